"""Writing TensorBoard's files."""

from .summary_record import SummaryRecord

__all__ = ["SummaryRecord"]
