"""Graceful stop: a signal to any rank requests it, and all ranks stop at the same step."""

import signal

from .launch import LAUNCH

is_requested = False
"""Whether this rank has received a signal."""
is_agreed = False
"""Whether any rank had received one before the latest barrier. Each step begins with a barrier."""


def stop_on_signals() -> None:
    """Make SIGINT, SIGTERM and SIGUSR1 only request a stop. Every launcher forwards SIGUSR1 without killing ranks."""

    def ask(number: int, frame: object) -> None:
        global is_requested
        is_requested = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, ask)


def should_stop() -> bool:
    """Whether to stop. All ranks get the same answer at the same point of a script, without communicating."""
    return is_agreed if LAUNCH.ranks > 1 else is_requested
