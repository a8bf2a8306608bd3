"""Loading a run's trained model, for `generate` and `export`."""

from msgspec.structs import replace

from ...common.stored import read_as
from ...models import GPT, Llama
from ...train.serialization import load_checkpoint
from ..config import JobConfig, load_without_devices
from ..errors import CommandError
from .build import model_of
from .checkpointer import newest
from .inputs import require_same_weights
from .run_folder import RunFolder


def trained_model(folder: RunFolder, dtype: str | None = None) -> tuple[JobConfig, GPT | Llama, int]:
    """The run's job, its model as the newest checkpoint has it, and that checkpoint's step.

    `dtype` replaces the run's `model.dtype`.
    """
    if not folder.config.exists():
        raise CommandError(f"{folder.path} is no folder of `autopar train`: it has no {folder.config.name}")
    job = load_without_devices(folder.config)
    job = replace(job, model=replace(job.model, dtype=dtype or job.model.dtype))
    if not (saved := newest(folder.path)):
        again = f"--resume {folder.path}" if folder.tokens.exists() else folder.config
        raise CommandError(f"the run in {folder.path} has no checkpoint. `autopar train {again}` trains it.")
    step, checkpoint = saved
    require_same_weights(job, folder)
    # Unless some weights were frozen, the checkpoint has them all, and the pretrained ones needn't exist.
    model = model_of(job, None if job.lora.rank else folder.pretrained)
    try:
        weights = load_checkpoint(checkpoint)
    except ValueError as error:
        raise CommandError(str(error)) from None
    for parameter in model.trainable_params():
        if parameter.name not in weights or weights[parameter.name].shape != parameter.shape:
            raise CommandError(
                f"{checkpoint} isn't of the run's model: it has no {parameter.name} of shape {parameter.shape}"
            )
        parameter.set_data(read_as(weights[parameter.name], parameter.dtype))
    return job, model, step
