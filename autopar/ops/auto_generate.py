"""MindSpore's path to the op classes and functions that it generates. They are the usual ones here."""

import sys

from .._namespace import publish
from .function import *  # noqa: F403
from .operations import *  # noqa: F403

publish(__name__)

gen_ops_prim = gen_ops_def = sys.modules[__name__]
sys.modules.update({f"{__name__}.{name}": gen_ops_prim for name in ("gen_ops_prim", "gen_ops_def")})
__path__: list[str] = []
