"""Intra-op parallelism: a kernel's loops are split into tasks for the thread pool, each a kernel again.

So the generators know nothing of threads. Tasks that would accumulate into the same elements each get a private copy of
those, and a last kernel reduces the copies.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ....ir.graph import constant
from ....ir.primitives.reduction import neutral
from ....ir.types import INT64, TensorType
from .arena import padded_bytes
from .kernel import Access, Argument, Instruction, Kernel
from .program import CpuProgram, KernelCall
from .views import Buffer

ParallelRegion = list[KernelCall]
"""Calls that may run concurrently, once those of the previous region have all ended."""

Counts = tuple[int, ...]
"""The number of parts that each loop is split into."""

TASK_COST = 100_000
"""The overhead of handing a task to another thread, in the unit of `_cost`: one vectorized step on one element."""

_TERMS_A_STEP = 4
"""How many multiply-adds of a matmul take as long as one step."""

_READING = 6
"""The steps that it takes to bring an element from another core's cache, or from memory."""

_ALIGNMENT = 16
"""Neighbouring elements stay together in whole vectors and cache lines."""


def parallelize(call: KernelCall, threads: int, task_cost: int = TASK_COST) -> list[ParallelRegion]:
    """Parallel regions that together do what `call` does. `with_scratch` allocates the buffers that they add."""
    kernel = call.kernel
    counts = _best_counts(kernel, threads, task_cost)
    if math.prod(counts) == 1:
        return [[call]]
    blocks = list(itertools.product(*(_parts(kernel, *split) for split in enumerate(counts))))
    before, after = list[ParallelRegion](), ParallelRegion()
    copies: dict[Instruction, Buffer] = {}
    for step in (step for step in kernel.steps if step.extent):
        target = call.arguments[step.accesses[0].argument]
        if _may_collide(kernel, step, counts):
            copies[step] = Buffer(TensorType((len(blocks), step.extent), step.dtype))
            after.append(_combining(step, copies[step], target, call))
            target = Argument(copies[step], 0)
        before += parallelize(_starting(step, target, call), threads, task_cost)
    tasks = [_task(call, block, number, copies) for number, block in enumerate(blocks)]
    return [*before, tasks, after] if after else [*before, tasks]


def with_scratch(program: CpuProgram, parallelized: Iterable[list[ParallelRegion]]) -> CpuProgram:
    """The program with its arena extended by the private copies of whichever call is running."""
    offsets, size = dict(program.offsets), program.arena_bytes
    for regions in parallelized:
        end = program.arena_bytes
        for buffer in (buffer for region in regions for task in region for buffer in task.buffers):
            if buffer.home == "arena" and buffer not in offsets:
                offsets[buffer], end = end, end + padded_bytes(buffer)
        size = max(size, end)
    return replace(program, offsets=offsets, arena_bytes=size)


@functools.lru_cache(1024)
def _best_counts(kernel: Kernel, threads: int, task_cost: int) -> Counts:
    """The fastest way to split one loop or two."""
    best = (1,) * len(kernel.loops)
    if threads == 1 or _cost(kernel, best) <= 2 * task_cost:
        return best
    has_rows = any(step.operation in ("reduce", "pv_matmul") for step in kernel.steps)
    stores = [step.accesses[0] for step in kernel.steps if step.writes and not step.extent]
    outer = range(len(kernel.loops) - kernel.row_loops * has_rows)
    free = [loop for loop in outer if all(store.strides[loop] for store in stores)]
    choices = [best]
    for first, second in itertools.combinations_with_replacement(free, 2):
        for count in range(1, min(threads, kernel.loops[first]) + 1):
            others = {1, min(threads // count, kernel.loops[second])}
            splits = [{second: other, first: count} for other in others]
            choices += [tuple(split.get(loop, 1) for loop in range(len(best))) for split in splits]
    # On a tie the outermost, so that a thread tends to find what it wrote in its own cache.
    choices = sorted(set(choices), reverse=True)
    return min(choices, key=lambda split: _cost(kernel, split) + task_cost * math.log2(math.prod(split)))


def _parts(kernel: Kernel, loop: int, count: int) -> list[range]:
    """Split a loop into at most `count` parts, all equal but the last, so that they need two kernels at most."""
    size = kernel.loops[loop]
    is_dense = any(abs(access.strides[loop]) == 1 for step in kernel.steps for access in step.accesses)
    alignment = _ALIGNMENT if is_dense and (kernel.matmul or loop == len(kernel.loops) - 1) else 1
    length = math.ceil(size / count / alignment) * alignment
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def _cost(kernel: Kernel, counts: Counts) -> float:
    """A rough time for the largest task."""
    loops = [len(_parts(kernel, *split)[0]) for split in enumerate(counts)]
    cost: float = math.prod(loops) * (len(kernel.steps) + _READING)
    for step in kernel.steps:
        if step.depth:
            read = sum(math.prod(itertools.compress(loops, access.strides)) for access in step.accesses)
            cost += step.depth.terms * (math.prod(loops) / _TERMS_A_STEP + read * _READING)
        if step.extent and _may_collide(kernel, step, counts):
            cost += step.extent * math.prod(counts) * _READING
    return cost


def _may_collide(kernel: Kernel, step: Instruction, counts: Counts) -> bool:
    """Whether two tasks may accumulate into one element."""
    axes = [
        (abs(stride), size, count > 1)
        for stride, size, count in zip(step.accesses[0].strides, kernel.loops, counts, strict=True)
        if count > 1 or (stride and size > 1)
    ]
    if step.table:
        axes.append((abs(step.table.stride), step.table.rows, False))
    reach = 0
    for stride, size, _ in sorted(axes):
        if stride <= reach:
            return any(is_split for *_, is_split in axes)
        reach += stride * (size - 1)
    return False


def _task(
    call: KernelCall, block: tuple[range, ...], number: int, copies: dict[Instruction, Buffer]
) -> KernelCall:
    arguments: dict[Argument, int] = {}
    steps: list[Instruction] = []
    numbers: list[int] = []

    def distance(access: Access) -> int:
        return sum(part.start * stride for part, stride in zip(block, access.strides, strict=True))

    def moved(access: Access, start: Argument) -> Access:
        argument = Argument(start.buffer, start.offset + distance(access))
        return Access(arguments.setdefault(argument, len(arguments)), access.strides)

    for step in call.kernel.steps:
        if step.operation == "position":
            # The first position is an argument, so that the tasks still share a kernel.
            first = constant(np.asarray(distance(step.accesses[0]), INT64))
            load = moved(Access(0, (0,) * len(block)), Argument(Buffer(first.type, "constant", first), 0))
            steps += [step, Instruction("load", INT64, accesses=(load,))]
            steps.append(Instruction("add", INT64, (len(steps) - 2, len(steps) - 1)))
        else:
            own = step in copies and Argument(copies[step], number * step.extent)
            accesses = tuple(
                moved(access, own or call.arguments[access.argument]) for access in step.accesses
            )
            operands = tuple(numbers[operand] for operand in step.operands)
            steps.append(step._replace(operands=operands, accesses=accesses, extent=0))
        numbers.append(len(steps) - 1)
    kernel = replace(call.kernel, loops=tuple(map(len, block)), steps=tuple(steps))
    return KernelCall(kernel, tuple(arguments), call.attributions)


def _starting(accumulation: Instruction, target: Argument, call: KernelCall) -> KernelCall:
    """A kernel that fills the target with the identity element."""
    assert accumulation.combine
    dtype = accumulation.dtype
    value = np.asarray(neutral(accumulation.combine, dtype), dtype)
    steps = (
        Instruction("literal", dtype, literal=value.tobytes()),
        Instruction("store", dtype, (0,), (Access(0, (1,)),)),
    )
    return KernelCall(Kernel((target.buffer.type.size,), 1, steps), (target,), call.attributions)


def _combining(accumulation: Instruction, copies: Buffer, target: Argument, call: KernelCall) -> KernelCall:
    load = Instruction("load", accumulation.dtype, accesses=(Access(0, (accumulation.extent, 1)),))
    total = accumulation._replace(operands=(0,), accesses=(Access(1, (0, 1)),), table=None)
    return KernelCall(
        Kernel(copies.type.shape, 1, (load, total)), (Argument(copies, 0), target), call.attributions
    )
