"""The keys of a job's config, with their defaults and ranges."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ...engine.planner.search.presets import STRATEGY_NAMES
from ...engine.sharding.cluster import Device
from ...engine.sharding.layout import FRAMEWORKS, MAX_DEVICES, RECOMPUTE_MODES
from ...engine.spmd.schedule import MAX_CHUNKS, SCHEDULE_NAMES
from .versions import VERSION

FIELD = re.compile(r"\{(\w[\w .-]*)\}")
"""A placeholder in `data.text`, `data.prompt` or `data.answer`, for a record's value under a key."""
HUB_DATASET = re.compile(
    r"(?!.*\.(txt|jsonl?|parquet|[ct]sv|gz|bz2|xz|zstd?)$)(?P<name>\w[\w.-]*/\w[\w.-]*)(@[\w./-]+)?"
)
"""A dataset's name, with a revision or without. The paths of files are absolute, so they never match."""

CHOICES = {
    "model.family": ("gpt", "llama", "mixtral"),
    "model.dtype": ("auto", "float32", "bfloat16", "float16"),
    "data.format": ("auto", "text", "records", "jsonl", "parquet", "csv", "tsv"),
    "data.tokenizer": ("auto", "json"),
    "data.chat": ("auto", "always", "never"),
    "data.stream": ("auto", "always", "never"),
    "train.objective": ("next_token", "dpo"),
    "train.decay": ("linear", "cosine", "none"),
    "parallel.gradient_compression": ("none", "bfloat16"),
    "parallel.strategy": STRATEGY_NAMES,
    "parallel.schedule": ("auto", *SCHEDULE_NAMES),
    "parallel.recompute": ("auto", *RECOMPUTE_MODES),
    "parallel.framework": ("any", *FRAMEWORKS),
}
NUMBER_OR_AUTO = ("train.balancing_weight", "parallel.zero", "train.accumulate")
SIZES = (
    "family",
    "layers",
    "width",
    "heads",
    "vocabulary",
    "kv_heads",
    "mlp_width",
    "tie_embeddings",
    "experts",
    "top_k",
)
"""The keys of [model] that a pretrained one decides for itself."""
ALTERNATIVES = (("steps", "epochs"), ("warmup", "warmup_steps"))
"""Keys of [train] that say the same in two units. Giving one sets the other to 0."""

Size = Annotated[int, Meta(ge=1, le=2**20)]
SizeOrDefault = Annotated[int, Meta(ge=0, le=2**22)]
Degree = Annotated[int, Meta(ge=0, le=MAX_DEVICES)]
"""0 leaves it to the search."""
Steps = Annotated[int, Meta(ge=1, le=2**31 - 1)]
StepsOrNone = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(ge=0, le=1e38)]


class Model(msgspec.Struct, frozen=True):
    pretrained: str = ""
    revision: str = ""
    family: str = "gpt"
    layers: Annotated[int, Meta(ge=1, le=4096)] = 3
    width: Size = 128
    heads: Size = 4
    context: Annotated[int, Meta(ge=0, le=2**20)] = 0
    """0 stands for one that suits the model."""
    dropout: Share = 0.0
    vocabulary: Size = 256
    kv_heads: SizeOrDefault = 0
    mlp_width: SizeOrDefault = 0
    experts: Annotated[int, Meta(ge=1, le=4096)] = 8
    top_k: Size = 2
    tie_embeddings: bool = False
    dtype: str = "auto"


class Lora(msgspec.Struct, frozen=True):
    rank: Annotated[int, Meta(ge=0, le=4096)] = 0
    alpha: Annotated[float, Meta(gt=0, le=1e38)] = 16.0
    targets: tuple[str, ...] | str = ()
    dropout: Share = 0.0
    adapter: str = ""


class Data(msgspec.Struct, frozen=True):
    path: str | tuple[str, ...] = ""
    eval_path: str | tuple[str, ...] = ""
    subset: str = ""
    split: str = "train"
    eval_split: str = ""
    format: str = "auto"
    stream: str = "auto"
    pack: bool = True
    isolate: bool = True
    tokenizer: str = "auto"
    chat: str = "auto"
    chat_template: str = ""
    ignore: tuple[str, ...] | str = ()
    strict: bool = True
    skip_invalid: bool = False
    text: str = ""
    prompt: str = ""
    answer: str = ""
    held_out: Share = 0.05
    held_out_tokens: Annotated[int, Meta(ge=2)] = 2**16


def paths_in(given: str | tuple[str, ...]) -> tuple[str, ...]:
    """The paths of `data.path` or `data.eval_path`, which may be one or a list."""
    return tuple(filter(None, [given] if isinstance(given, str) else given))


class Train(msgspec.Struct, frozen=True):
    objective: str = "next_token"
    dpo_beta: Annotated[float, Meta(gt=0, le=1e38)] = 0.1
    steps: StepsOrNone = 800
    epochs: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    batch: Size = 16
    accumulate: Size | Literal["auto"] = 1
    learning_rate: Rate | None = None
    """If None, `load_job` fills in a rate that suits the kind of job."""
    min_learning_rate: Rate = 0.0
    warmup: Share = 0.1
    warmup_steps: StepsOrNone = 0
    decay: str = "linear"
    beta1: Share = 0.9
    beta2: Share = 0.99
    clip_norm: Rate | None = None
    """If None, `load_job` fills in 1 for a pretrained model, and otherwise 0."""
    weight_decay: Rate = 0.1
    balancing_weight: Rate | Literal["auto"] = "auto"
    """By default the model's own."""
    balancing_batch: SizeOrDefault = 0
    """The rows over which the balancing loss is taken. 0 stands for a micro-batch."""
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    eval_every: Steps = 200
    tensorboard: bool = False


class Checkpoint(msgspec.Struct, frozen=True):
    every: Steps = 200
    keep: Annotated[int, Meta(ge=0)] = 2
    keep_best: bool = False


class Sample(msgspec.Struct, frozen=True):
    prompt: str = ""
    length: Annotated[int, Meta(ge=0, le=2**20)] = 300
    temperature: Rate = 0.7
    top_k: SizeOrDefault = 0
    chat: bool = False


class Parallel(msgspec.Struct, frozen=True):
    ranks: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 2
    strategy: str = "auto"
    data: Degree = 0
    tensor: Degree = 0
    context: Degree = 0
    expert: Degree = 0
    stages: Degree = 0
    schedule: str = "auto"
    chunks: Annotated[int, Meta(ge=0, le=MAX_CHUNKS)] = 0
    zero: Annotated[int, Meta(ge=0, le=3)] | Literal["auto"] = "auto"
    recompute: str = "auto"
    framework: str = "any"
    cluster: str = ""
    memory_limit: int | str = ""
    gradient_compression: str = "none"


class JobConfig(msgspec.Struct, frozen=True):
    version: Annotated[int, Meta(ge=1)] = VERSION
    model: Model = Model()
    lora: Lora = Lora()
    data: Data = Data()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    sample: Sample = Sample()
    parallel: Parallel = Parallel()


def has_frozen_weights(job: JobConfig) -> bool:
    """Whether the job needs pretrained weights that no checkpoint holds: under LoRA, or as DPO's reference."""
    return bool(job.lora.rank) or job.train.objective == "dpo"


def batch_shape(job: JobConfig) -> tuple[int, ...]:
    """The shape of a step's token ids. A preference pair is two rows."""
    return job.train.batch, *[2] * (job.train.objective == "dpo"), job.model.context


def with_dtype(job: JobConfig, dtype: str) -> JobConfig:
    """The job with `dtype` in place of "auto"."""
    return replace(job, model=replace(job.model, dtype=dtype)) if job.model.dtype == "auto" else job


def best_dtype(device: Device) -> str:
    """What "auto" stands for: bfloat16 on a GPU that has matmuls of it."""
    has_it = device.kernels == "gpu" and device.matmul_gflops and device.matmul_gflops.bfloat16
    return "bfloat16" if has_it else "float32"
