"""Where a workload's step spends its time: `python -m benchmarks.calls gpt`."""

import argparse
from collections import defaultdict

import numpy as np

from autopar import Tensor
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.executable import Executable, Timing, allocate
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

    executable = Executable(compiled.program, None)
    steps = [executable.profile(inputs, state) for _ in range(7)]
    alike = defaultdict(list)
    for timings in zip(*steps, strict=True):
        call = timings[0].call
        alike[getattr(call, "kernel", call)].append(
            Timing(call, np.median([each.seconds for each in timings]))
        )
    totals = [(sum(each.seconds for each in group), len(group), group[0].call) for group in alike.values()]
    for seconds, count, call in sorted(totals, key=lambda total: -total[0]):
        print(f"{count:3} calls {Timing(call, seconds)}")
    print(f"{1e3 * sum(total[0] for total in totals):.1f} ms in all, {compiled.program!r}")


if __name__ == "__main__":
    main()
