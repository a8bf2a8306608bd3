"""Where a workload's step spends its time: `python -m benchmarks.calls gpt`."""

import argparse
from collections import defaultdict

import numpy as np

from autopar import Tensor
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.allocator import allocate
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.capture.state import peek

from . import with_autopar, workloads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("workload", choices=workloads.NAMES)
    workload = workloads.load(parser.parse_args().workload)
    inputs = [workload.x, workload.y]
    compiled, _ = compile_only(with_autopar.training_cell(workload), list(map(Tensor, inputs)))
    values = [peek(variable) for variable in compiled.captured.variables]
    state = [allocate(value.type) for value in values]
    for array, value in zip(state, values, strict=True):
        array[...] = value.read()

    executable = CpuExecutable(compiled.program, None)
    steps = []
    for _ in range(7):
        with executable.timed() as timings:
            executable.run(inputs, state)
        steps.append(timings)
    alike = defaultdict(list)
    for call, timings in zip(compiled.program.calls, zip(*steps, strict=True), strict=True):
        alike[getattr(call, "kernel", call)].append(
            (np.median([each.seconds for each in timings]), timings[0])
        )
    totals = [(sum(seconds for seconds, _ in group), len(group), group[0][1]) for group in alike.values()]
    for seconds, count, first in sorted(totals, key=lambda total: -total[0]):
        print(f"{count:3} calls {1e3 * seconds:9.3f} ms  {first.name}  {'; '.join(first.origins)}")
    print(f"{1e3 * sum(total[0] for total in totals):.1f} ms in all, {compiled.program!r}")


if __name__ == "__main__":
    main()
