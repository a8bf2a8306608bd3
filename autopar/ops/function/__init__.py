"""The ops as functions, one family a file. Each is a composition of primitives or of other ops."""

from ..._namespace import publish
from .activation import *
from .affine import *
from .array import *
from .attention import *
from .communication import *
from .convolution import *
from .creation import *
from .dropouts import *
from .effects import *
from .elementwise import *
from .indexing import *
from .linear import *
from .logic import *
from .loss import *
from .normalization import *
from .padding import *
from .pooling import *
from .random import *
from .reduction import *
from .resizing import *
from .sampling import *
from .scattering import *
from .slicing import *
from .sorting import *
from .updates import *

publish(__name__)
