"""The schedules' tables and the simulator, against closed forms and PyTorch's tables."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from torch.distributed.pipelining import ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble

from autopar.engine.ir.occupancy import Occupancy
from autopar.engine.ir.tags import EPILOGUE, PROLOGUE, Part, PartKind
from autopar.engine.planner.pipeline.parts import send_buffers
from autopar.engine.planner.pipeline.schedule_choice import closed_form
from autopar.engine.planner.pipeline.simulate import StageTimes, makespan, simulate
from autopar.engine.spmd.schedule import Schedule, one_forward_one_backward

FORWARD, BACKWARD, WEIGHT = PartKind.FORWARD, PartKind.BACKWARD, PartKind.WEIGHT_GRADIENT
SCHEDULES = [
    Schedule(name, chunks, depth)
    for name, chunks in (
        ("1f1b", 1),
        ("interleaved", 2),
        ("interleaved", 3),
        ("zero_bubble", 1),
        ("zero_bubble", 3),
    )
    for depth in (1, 2)
]


def even_run(schedule, stages, count, message=0):
    """A chunk's forward pass, its input's gradient and its weights' take a second each."""
    seconds = {FORWARD: 1, BACKWARD: 1, WEIGHT: 1} if schedule.splits_backward else {FORWARD: 1, BACKWARD: 2}
    parts = {Part(kind, chunk): own for kind, own in seconds.items() for chunk in range(schedule.chunks)}
    times = StageTimes(parts | {PROLOGUE: 0.5, EPILOGUE: 0.25}, dict.fromkeys(parts, message))
    return simulate([times] * stages, schedule.table(stages, count))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_each_micro_batch_passes_every_part_once_and_in_order_and_no_table_hangs(schedule):
    for stages, count in itertools.product((1, 2, 3, 5), range(1, 18)):
        for spans in even_run(schedule, stages, count):
            actions = [span.action for span in spans[1:-1]]
            parts = sorted({part for part, _ in actions}, key=Part.position)
            assert len(parts) == schedule.chunks * (2 + schedule.splits_backward)
            for index in range(count):
                assert [part for part, own in actions if own == index] == parts
            for part in parts:
                assert [index for own, index in actions if own == part] == list(range(count))


@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 2), (4, 8), (3, 12)])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_the_bubble_is_that_of_the_papers(schedule, stages, count):
    # A chunk's F + B for each later stage, or with the backward pass split, its F + B - W.
    loop = 3 * schedule.chunks * count + (stages - 1) * (1 if schedule.splits_backward else 3)
    assert makespan(even_run(schedule, stages, count)) == 0.75 + loop
    assert closed_form(schedule, count, np.full((schedule.chunks, stages), 3), 0, 1 / 3) == pytest.approx(
        loop
    )


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_the_closed_form_follows_the_simulator_over_slow_links(schedule):
    for message in (0.25, 1):
        estimate = closed_form(schedule, 32, np.full((schedule.chunks, 4), 3), message, 1 / 3)
        assert estimate == pytest.approx(makespan(even_run(schedule, 4, 32, message)), rel=0.1)


def test_a_deeper_warm_up_hides_all_messages_but_the_first_and_the_last():
    assert makespan(even_run(Schedule(warmup_depth=2), 3, 7, 0.5)) == 0.75 + 3 * (7 + 2) + 2 * 0.5 * 2


@pytest.mark.parametrize(
    ("schedule", "held"),
    [
        (Schedule(), [4, 3, 2, 1]),
        (Schedule("zero_bubble"), [4, 4, 4, 4]),
        # Korthikanti et al.'s 1 + (p - 1) / (p m) times 1F1B's, on the first stage.
        (Schedule("interleaved", 3, 2), [4 * (1 + 3 / 12), 13 / 3, 11 / 3, 3]),
    ],
)
def test_the_activations_in_flight(schedule, held):
    found = [Occupancy.of([part for part, _ in actions]).held for actions in schedule.table(4, 16)]
    assert found == pytest.approx(held)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_no_table_hangs_when_senders_wait_for_their_buffers(schedule):
    """Between every two virtual stages there is a channel each way."""
    stages, count = 3, 7
    virtual = [(stage, chunk) for chunk in range(schedule.chunks) for stage in range(stages)]
    channels = [
        tuple((stage, Part(kind, chunk)) for stage, chunk in ends)
        for kind, order in ((FORWARD, virtual), (BACKWARD, virtual[::-1]))
        for ends in itertools.combinations(order, 2)
        if ends[0][0] != ends[1][0]
    ]

    def finishes(fewer):
        left, done = [list(actions) for actions in schedule.table(stages, count)], set()

        def is_ready(stage, part, index):
            needs = [(*sender, index) for sender, receiver in channels if receiver == (stage, part)]
            for sender, receiver in (ends for ends in channels if ends[0] == (stage, part)):
                needs.append(
                    (*receiver, index - send_buffers(schedule, stages, count, sender, receiver) + fewer)
                )
            return all(each in done or each[2] < 0 for each in needs)

        while ready := [stage for stage, own in enumerate(left) if own and is_ready(stage, *own[0])]:
            done.update((stage, *left[stage].pop(0)) for stage in ready)
        return not any(left)

    assert finishes(0) and not finishes(2)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ScheduleInterleaved1F1B, Schedule("interleaved", 3, 2)),
        (ScheduleInterleavedZeroBubble, Schedule("zero_bubble", 3)),
    ],
)
@pytest.mark.parametrize("count", [4, 10])
def test_the_interleaved_tables_are_pytorchs(theirs, ours, count):
    sizes = SimpleNamespace(
        pp_group_size=4, n_local_stages=3, _n_microbatches=count, microbatches_per_round=count // (count // 4)
    )
    kinds = {"F": FORWARD, "B": BACKWARD, "I": BACKWARD, "W": WEIGHT}
    for stage, actions in enumerate(ours.table(4, count)):
        expected = [
            (Part(kinds[each.computation_type.value], each.stage_index // 4), each.microbatch_index)
            for each in filter(None, theirs._calculate_single_rank_operations(sizes, stage))
        ]
        assert list(actions[1:-1]) == expected


def test_the_simulator_refuses_a_schedule_that_would_hang():
    table = one_forward_one_backward(1, 2, 2), one_forward_one_backward(0, 2, 2)
    with pytest.raises(ValueError, match="wait for each other"):
        simulate([StageTimes({}, {Part(BACKWARD): 0})] * 2, table)
