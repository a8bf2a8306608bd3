"""The ops as functions, one family a file. Each is a composition of primitives or of other ops."""

from ..._namespace import publish
from .activation import *
from .array import *
from .creation import *
from .effects import *
from .elementwise import *
from .indexing import *
from .indexing import getitem
from .linear import *
from .loss import *
from .normalization import *
from .random import *
from .reduction import *
from .updates import *

publish(__name__)
