"""A request to stop, which a signal makes of one rank or more, and which all heed at the same step."""

import signal

from .launch import LAUNCH

is_asked = False
"""Of this rank."""
is_agreed = False
"""Whether it was asked of any rank before their latest meeting. Each step begins with one."""


def stop_on_signals() -> None:
    """Have Ctrl-C, SIGTERM and SIGUSR1 only ask. The last is the one that every launcher passes on in peace."""

    def ask(number: int, frame: object) -> None:
        global is_asked
        is_asked = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, ask)


def should_stop() -> bool:
    """The same on all ranks at the same place in a script. It doesn't communicate."""
    return is_agreed if LAUNCH.ranks > 1 else is_asked
