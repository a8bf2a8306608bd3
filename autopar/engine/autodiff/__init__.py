"""Reverse-mode differentiation. The backward pass is more primitives, so it can be differentiated in turn."""

from .backward import Tape, pull_back, recording, through, watch

__all__ = ["Tape", "pull_back", "recording", "through", "watch"]
