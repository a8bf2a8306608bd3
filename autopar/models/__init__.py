"""Models, written for one device like any user's."""

from .._namespace import publish
from .gpt import *
from .llama import *

publish(__name__)
