"""What the engine is told of the context, which it never reads itself."""

from typing import NamedTuple

from .ir.mesh import NamedSharding
from .plan_file.format import PlanFile
from .planner.pipeline.schedule_choice import PipelineRequest
from .sharding.layout import Framework, ParallelLayout
from .spmd.schedule import ScheduleRequest


class DeviceChoice(NamedTuple):
    """What a rank computes on."""

    backend: str = "cpu"
    """The name of a folder in `backend/`."""
    is_gpu: bool = False
    gpu_index: int | None = None
    """Among the visible GPUs. None stands for that of the local rank."""
    tf32_matmuls: bool = False
    tf32_convolutions: bool = False


class Options(NamedTuple):
    ranks: int = 1
    """How many ranks the job is said to have."""
    rank: int = 0
    tensors_are_global: bool = False
    """Whether the ranks share one graph. If not, each has a graph of its own."""
    is_replica: bool = False
    """Whether each rank trains its own copy of the model on its own batch."""
    full_batch: bool | None = True
    """Whether every rank is given the whole of each input, and not just its own rows.

    None leaves that to a function's first call, and stands for False where nothing runs.
    """
    cluster: str | None = None
    strategy: str = "auto"
    memory_limit: int | None = None
    """Bytes a rank. None stands for the cluster file's, or else for what the rank has."""
    parameter_broadcast: bool = False
    """Whether Parameters that differ between ranks take rank 0's values."""
    input_slices: tuple[tuple[int, ...] | NamedSharding, ...] = ()
    """How the block that a rank is given of each input is cut, if not just by rows."""
    shards_optimizer: bool = False
    sharded_state: tuple[int, ...] = ()
    """What that comes to for one graph: the places of the state that no two ranks may both hold."""
    micro_batches: int | None = 1
    """Into how many a training graph is cut, if it has none of its own. None leaves that to the search."""
    layout: ParallelLayout = ParallelLayout(stages=1)
    """What the user has pinned."""
    framework: Framework | None = None
    """If set, only plans that it can run are searched."""
    schedule: ScheduleRequest = ScheduleRequest()
    owner_stages: tuple[int | None, ...] = ()
    """For one graph: the stage of each of its Parameters that has one already."""
    load_from: PlanFile | None = None
    save_to: PlanFile | None = None
    runs_on: DeviceChoice = DeviceChoice()

    @property
    def stages(self) -> int | None:
        """Of the pipeline. None leaves their number to the search."""
        return self.layout.stages

    @property
    def pipeline(self) -> PipelineRequest:
        return PipelineRequest(self.schedule, self.layout, self.framework)

    def with_stages(self, stages: int | None) -> "Options":
        return self._replace(layout=self.layout._replace(stages=stages))

    @property
    def devices(self) -> int:
        """How many ranks share the graph."""
        return self.ranks if self.tensors_are_global else 1

    @property
    def device(self) -> int:
        """Which of those this is."""
        return self.rank if self.tensors_are_global else 0
