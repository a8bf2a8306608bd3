"""Steered plans give the numbers of one rank."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from auto_parallel import (  # noqa: F401
    check_a_converted_checkpoint_trains_on_under_another_plan,
    check_a_loop_over_shards_of_unequal_length,
    check_a_model_trains_and_saves_by_its_networks_settings,
    check_a_rank_holds_the_block_of_its_layout,
    check_ranks_hand_in_the_blocks_of_a_layout,
    check_two_cells_with_different_settings_take_turns,
)
from harness import RANK, RANKS, alone, close, held, noise, run_checks, set_mode, trainer

import autopar
from autopar import nn, ops
from autopar.engine.backend.base import backend_for
from autopar.engine.planner.search.search import Search

FOLDER = Path(sys.argv[1])
X, Y = noise(8, 12), noise(8, 4, seed=1)


def session(x=X, y=Y):
    network = nn.SequentialCell(nn.Dense(12, 10), nn.Tanh(), nn.Dense(10, 4))
    step = trainer(network)
    return tuple(float(step(x, y)) for _ in range(3)), step


def check_ranks_hand_in_blocks():
    expected, _ = alone(session)
    for slices in [((1, RANKS), (RANKS, 1)), ((2, RANKS // 2), (1, 2)), ((1, 1), (2, 1))]:
        blocks = []
        for whole, (rows, columns) in zip((X, Y), slices, strict=True):
            row, column = divmod(RANK % (rows * columns), columns)
            blocks.append(np.split(np.split(whole, rows)[row], columns, 1)[column])
        set_mode(dataset_strategy=slices)
        close(session(*blocks)[0], expected)


def check_a_sharded_optimizer():
    expected, _ = alone(session)
    set_mode(enable_parallel_optimizer=True, strategy="data_parallel")
    losses, step = session(np.array_split(X, RANKS)[RANK], np.array_split(Y, RANKS)[RANK])
    close(losses, expected)
    assert (held(step.weights[0]), held(step.optimizer.moment1[0])) == ((10, 12), (10, 12 // RANKS))


def check_a_sharded_optimizer_that_is_called_by_itself():
    set_mode(enable_parallel_optimizer=True)
    weight = autopar.Parameter(X)
    optimizer = nn.Momentum([weight], 0.5, 0.9)
    optimizer([autopar.Tensor(X)])
    close(weight, X / 2)
    assert held(optimizer.moments[0]) == (8 // RANKS, 12)


def check_a_saved_plan_is_followed():
    expected, _ = alone(session)
    set_mode(full_batch=True, enable_parallel_optimizer=True, strategy_ckpt_save_file=FOLDER / "plan.json")
    saved = [held(each) for each in session()[1].get_parameters() if each.ndim == 2]
    set_mode(full_batch=True, strategy_ckpt_load_file=FOLDER / "plan.json")
    losses, step = session()
    close(losses, expected)
    assert [held(each) for each in step.get_parameters() if each.ndim == 2] == saved


def check_a_search_is_made_once():
    solve, solved = Search.solve, []
    Search.solve = lambda *args, **kwargs: solved.append(1) or solve(*args, **kwargs)
    (expected, _), usual = alone(session), os.environ["AUTOPAR_CACHE_DIR"]

    def searches(folder, **settings):
        solved.clear()
        os.environ["AUTOPAR_CACHE_DIR"] = str(FOLDER / folder)
        set_mode(full_batch=True, **settings)
        close(session()[0], expected)
        return bool(ops.all_reduce(autopar.Tensor(len(solved))))

    cluster = FOLDER / f"cluster-{RANK}.toml"
    assert searches("cache") and not searches("cache")
    for rate in (1, 2):
        cluster.write_text(f"version = 1\ndevice.gflops = {rate}")
        assert searches("cache", cluster=cluster)
    for file in (FOLDER / "cache" / "plans").iterdir() if RANK == 0 else ():
        file.write_bytes(file.read_bytes()[:-9])
    assert searches("cache")
    assert searches(cluster / "not a folder")
    Search.solve, os.environ["AUTOPAR_CACHE_DIR"] = solve, usual


def check_a_rank_with_a_larger_program_than_the_first_is_heeded():
    """Rank 0 has the largest shards, so the last rank's program is made out to be larger than it is."""

    def peak(**settings):
        set_mode(full_batch=True, **settings)
        losses, step = session()
        close(losses, expected)
        return step._compiled().latest.stage_plan.peak_bytes

    def inflated(backend, plan, rank, *more):
        program = lower(backend, plan, rank, *more)
        if rank < RANKS - 1:
            return program
        lasts.append(program)
        size = "message_bytes" if backend.is_host else "memory_bytes"
        return replace(program, **{size: getattr(program, size) + 256})

    expected, _ = alone(session)
    kind = type(backend_for(autopar.context._options().runs_on))
    roomy, lasts, lower = peak(), [], kind.lower
    with (
        mock.patch.object(kind, "lower", inflated),
        mock.patch.dict(os.environ, AUTOPAR_CACHE_DIR=str(FOLDER / "cache")),
    ):
        assert peak(memory_limit=roomy) <= roomy
    assert bool(lasts) == (RANK in (0, RANKS - 1))


run_checks(globals())
