"""All transforms of images, at another of MindSpore's paths."""

from ..._namespace import leave_out_names
from .colors import *  # noqa: F403
from .conversions import *  # noqa: F403
from .crops import *  # noqa: F403
from .warps import *  # noqa: F403

LEFT_OUT = """AdjustBrightness AdjustContrast AdjustGamma AdjustHue AdjustSaturation AdjustSharpness Affine
AutoAugment AutoAugmentPolicy BoundingBoxAugment ConvertColor CutMixBatch DecodeVideo Erase FiveCrop HsvToRgb
LinearTransformation MixUp MixUpBatch NormalizePad PadToSize Perspective Posterize RandAugment RandomAdjustSharpness
RandomAutoContrast RandomEqualize RandomGrayscale RandomInvert RandomLighting RandomPerspective RandomResize
ResizedCrop RgbToHsv Rotate Solarize TenCrop TrivialAugmentWide UniformAugment""".split()  # noqa: SIM905

leave_out_names(__name__, *LEFT_OUT)
