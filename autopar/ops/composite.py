"""Functions of functions, at MindSpore 1.x's path, where the other functions are found as well."""

from .._namespace import publish
from .function import *
from .gradients import GradOperation
from .language import HyperMap, Map, MultitypeFuncGraph, add_flags, hyper_map
from .legacy.gradients import grad_all

publish(__name__)
