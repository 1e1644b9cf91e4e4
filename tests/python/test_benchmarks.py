"""The benchmarks compare like with like, and the sweep leaves nothing out. Nothing is timed."""

import inspect
from itertools import product

import pytest
import torch

import lorentzflow as lf
from benchmarks import contests, fixed, sweep
from benchmarks.cells import Cell
from benchmarks.harness import LIMIT, OURS

CPU = torch.device("cpu")
SHAPES = {
    "rows": (6, 5),
    "pairs": (6, 13, 5),
    "square": (7, 7, 5),
    "samples": (3, 9),
    "paths": (5, 3, 9),
    "clips": (2, 6, 263),
    "joints": (3, 6, 66),
}
FIXED_ONLY = {
    "info_nce on duplicates": (12, 12, 5),
    "info_nce on a collapsed batch": (12, 12, 5),
    "MERU head's loss": (7, 7, 5),
    "geoopt.RiemannianAdam.step": (6, 5),
    "HFM training step": (4, 5, 8),
    "HFM inference": (4, 5, 8),
    "50-step traced motion sample": (2, 6, 263),
}


def check(cell, tolerance):
    work = contests.build(cell, CPU)
    functions = contests.contenders(cell, work, CPU, inductor=False)
    expected = contests.as_tuple(functions.pop(OURS)(*work.inputs))
    assert "eager" in functions
    for name, function in functions.items():
        found = contests.as_tuple(function(*work.inputs))
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance, msg=f"{cell} {name}: {{}}".format
        )
        # geoopt's own metric ignores the point.
        if cell.backward and (cell.op, name) != ("geoopt.inner", "geoopt"):
            pairs = zip(
                contests.leaves(work.inputs), contests.runner(function, work.inputs)(), strict=True
            )
            assert all(gradient is not None for leaf, gradient in pairs if leaf.dim()), cell


@pytest.mark.parametrize("name", sweep.SWEPT)
def test_baselines_compute_what_the_op_does(name):
    op = sweep.SWEPT[name]
    for layout, backward in product(op.layouts, {False, op.has_backward}):
        learnt = backward and op.has_curvature and layout != "strided"
        shape = SHAPES[op.family]
        check(Cell(name, shape, backward, op.ways[0], "float64", layout, learnt, 0.7), 1e-5)
    if "autocast" in op.ways:
        check(Cell(name, SHAPES[op.family], op.has_backward, "autocast", curv=0.7), 2e-3)


@pytest.mark.parametrize("name", [name for name in contests.OPS if name not in sweep.SWEPT])
def test_jobs_compute_the_same_on_plain_geometry(name):
    check(Cell(name, FIXED_ONLY[name], curv=0.7), 1e-3)
