"""Attention."""

from .fused_scores import FusedScores as Attention

__all__ = ["Attention"]
