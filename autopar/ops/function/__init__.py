"""The ops as functions, one family a file. Each is a composition of primitives or of other ops."""

from ..._namespace import publish
from .activation import *
from .affine import *
from .array import *
from .attention import *
from .boxes import *
from .communication import *
from .convolution import *
from .creation import *
from .dropouts import *
from .effects import *
from .elementwise import *
from .formulas import *
from .grids import *
from .indexing import *
from .linear import *
from .logic import *
from .loss import *
from .margin_loss import *
from .normalization import *
from .padding import *
from .patches import *
from .pooling import *
from .products import *
from .random import *
from .reduction import *
from .replacing import *
from .resizing import *
from .sampling import *
from .scattering import *
from .slicing import *
from .sorting import *
from .stacking import *
from .statistics import *
from .transformer import *
from .updates import *

publish(__name__)
