"""Where MindSpore's scripts also find `GlobalComm`."""

from .management import GlobalComm

__all__ = ["GlobalComm"]
