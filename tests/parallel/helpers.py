from autopar.engine.plan_file.op_calls import operand_slices


def slices_by_op(net):
    """The slice counts of each forward op's operands in the plan that was made last, by the op's path."""
    calls = operand_slices(net._compiled().latest.stage_plan)
    return {call.name: list(map(list, slices)) for call, slices in calls.items()}
