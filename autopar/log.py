"""The logger that MindSpore's scripts write to. It is the standard library's logger "autopar"."""

import logging
import os

__all__ = ["critical", "debug", "error", "get_level", "info", "warning"]

_LEVELS = {
    "0": logging.DEBUG,
    "1": logging.INFO,
    "2": logging.WARNING,
    "3": logging.ERROR,
    "4": logging.CRITICAL,
}

_logger = logging.getLogger("autopar")
if (_asked := os.environ.get("GLOG_v")) in _LEVELS:  # noqa: SIM112
    _logger.setLevel(_LEVELS[_asked])
    # Without a handler of its own, only warnings and worse are shown.
    _logger.addHandler(logging.StreamHandler())
    _logger.propagate = False

debug, info, warning = _logger.debug, _logger.info, _logger.warning
error, critical = _logger.error, _logger.critical


def get_level() -> str:
    """The least level that is shown, as the variable `GLOG_v` sets it: from "0", debug, to "4", critical."""
    return max((name for name, level in _LEVELS.items() if level <= _logger.getEffectiveLevel()), default="0")
