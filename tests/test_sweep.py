"""The sweep covers every op, makes calls that the ops accept, and tells cliffs from mere work."""

import math

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmark.conditions import NOT_MEASURED, Conditions
from benchmark.sweep import report
from benchmark.sweep.catalog import NOT_SWEPT, SWEEPS
from benchmark.sweep.cliffs import find_cliffs
from benchmark.sweep.plan import counts, near
from benchmark.sweep.results import FILE_NAME, Curve, Point, SweepRun
from support.registry import OPS


def test_every_op_has_a_sweep_or_a_reason():
    assert sorted([*{sweep.op for sweep in SWEEPS}, *NOT_SWEPT]) == OPS
    assert len({sweep.name for sweep in SWEEPS}) == len(SWEEPS)


def unwritten(x):
    """Pages that are never touched cost nothing."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


@pytest.mark.parametrize("sweep", SWEEPS, ids=lambda sweep: sweep.name)
def test_the_op_accepts_every_call(sweep):
    """On a CPU the native op only checks its arguments. The reference would be too slow at these sizes."""
    check = getattr(torch.ops.decodeops_native, sweep.op)
    for series in sweep.series():
        for size in series.sizes:
            with torch.device("meta"):
                arguments = sweep.problem(series, size).arguments
            check(**tree_map_only(Tensor, unwritten, arguments))
    with pytest.raises(RuntimeError, match=f"{sweep.op}: .* must"):
        check(**tree_map_only(Tensor, lambda x: unwritten(x.double()), arguments))


def curve(sizes, time, work=lambda size: 1, option=""):
    return Curve("op", "size", {}, option, [Point(size, time(size), work(size)) for size in sizes])


def found(*curves):
    return [(cliff.slow.size, cliff.fast.size) for cliff in find_cliffs(curves)]


def test_time_that_follows_the_work_is_no_cliff():
    assert found(curve(counts(512), lambda rows: 3 * rows, work=float)) == []
    assert found(curve(counts(512), lambda rows: 3, work=float)) == []


def test_a_tile_that_overflows_is_found_once():
    tiles = curve(counts(48), lambda rows: math.ceil(rows / 16))
    assert found(tiles) == [(17, 16), (33, 32)]


@pytest.mark.parametrize(("multiprocessors", "expected"), [(132, (136, 129)), (108, (128, 96))])
def test_a_second_wave_of_blocks_is_found(multiprocessors, expected):
    assert found(curve(counts(192), lambda rows: math.ceil(rows / multiprocessors), work=float)) == [expected]


def test_unaligned_sizes_and_slow_small_ones_are_found():
    assert found(curve(near(4096), lambda size: 3 if size % 8 else 1)) == [(4097, 4096), (4098, 4104)]
    assert found(curve(counts(16), lambda rows: 5 if rows <= 8 else 1)) == [(8, 9)]


def test_a_rise_in_two_small_steps_is_found():
    assert found(curve([128, 129, 136], {128: 10, 129: 13, 136: 17}.get)) == [(136, 128)]


def test_an_option_is_held_to_the_plain_call_and_its_own_work():
    plain = curve([1, 64], lambda rows: 10)
    assert found(plain, curve([1, 64], {1: 30, 64: 13}.get, option="slow for one row")) == [(1, 1)]
    assert found(plain, curve([1, 64], lambda rows: 25, work=lambda rows: 2, option="twice the bytes")) == []


def test_a_stored_run_gives_its_table(tmp_path):
    assert report.section(tmp_path) == NOT_MEASURED
    steps = curve(counts(48), lambda rows: 10 * math.ceil(rows / 16))
    SweepRun(Conditions("2000-01-01", "GPU", {"torch": "2"}, "", {}), [steps]).save(tmp_path / FILE_NAME)
    (row,) = [line for line in report.section(tmp_path).splitlines() if line.startswith("| op")]
    cells = [cell.strip() for cell in row.split("|")[1:-1]]
    assert cells == ["op", "size = 17, 33", "2.00x", "17 against 16", "20.0 against 10.0"]
