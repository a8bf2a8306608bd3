"""The job of `test_op_table.py`: every case of the op table, sharded, against one rank's eager results.

Half of the cases have their inputs pinned to be cut along the first axis, and half along the last. The
cluster file makes any computation dearer than any transfer, so the search cuts whatever else it can.
"""

import json
import sys
import traceback
import zlib

from harness import RANK, RANKS, alone, set_mode

import autopar
from autopar import Parameter, ops
from autopar.common.api import compile_only
from autopar.engine.ir.attribution import inside_cell
from tests.ops.table import all_cases, assert_same, flattened, score

CLUSTER, REPORTS, STRIDE = sys.argv[1:]


def pinned(x, end):
    long_axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    if not long_axes or isinstance(x, Parameter):
        return x
    slices = tuple(RANKS if axis == long_axes[end] else 1 for axis in range(x.ndim))
    return ops.Identity().shard((slices,))(x)


def with_gradients(case, end):
    def function(*inputs):
        inputs = [pinned(x, end) for x in inputs]
        places = tuple(place for place, x in enumerate(inputs) if x.dtype is autopar.float64)

        def scored(*xs):
            with inside_cell("case"):
                results = tuple(flattened(case.function(*xs)))
            return score(results), results

        if not case.point():
            return scored(*inputs)[1]
        (_, results), gradients = autopar.value_and_grad(scored, places, has_aux=True)(*inputs)
        return results, gradients

    return function


def nodes_cut(plan):
    """For each of the op's own nodes that reads more than scalars, whether the ranks share its work."""
    return [
        not all(sharding.is_replicated for side in strategy for sharding in side)
        for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
        if "case" in node.origin.cells and any(value.ndim for value in node.inputs)
    ]


def check(case):
    function, tensors = with_gradients(case, -(zlib.crc32(case.name.encode()) % 2)), case.tensors()
    expected = alone(case.run, function, case.tensors())
    set_mode(full_batch=True, cluster=CLUSTER)
    found = case.run(autopar.jit(function), tensors)
    cut = nodes_cut(compile_only(function, tensors)[0].stage_plan)
    assert_same(found, expected, case.tolerance)
    return {"nodes": len(cut), "cut": sum(cut)}


reports = {}
for name, case in list(all_cases().items())[:: int(STRIDE)]:
    try:
        reports[name] = check(case)
    except Exception:
        reports[name] = {"error": traceback.format_exc()}
with open(f"{REPORTS}/{RANK}.json", "w") as file:
    json.dump(reports, file)
