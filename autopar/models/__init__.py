"""The bundled models, written for one device like any user's."""

from .._namespace import publish
from .adapters import *
from .decoding import *
from .gpt import *
from .llama import *
from .lora import *
from .pretrained import *
from .resnet import *

publish(__name__)
