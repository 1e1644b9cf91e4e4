"""Bad input gets an error that names the argument and its value."""

import json
import math

import pytest
import torch

import lorentzflow as lf
from lorentzflow._build import BUILD, read_build
from op_table import OPS
from samples import gradients, points

X, Y = points(4, 3), points(6, 3)
LABELS = torch.tensor([0, 1, 2, 3])


def loss(*arguments, **options):
    return lf.info_nce(*arguments, **{"temperature": 0.1, **options})


def field(x, t):
    return x


BAD_CALLS = {
    r"dist: y has shape \[6, 4\], whose leading dimensions .* \[4\]": lambda: lf.dist(X, Y),
    r"x and v must have the same last dimension.*\[4, 4\] and \[4, 3\]": lambda: lf.expmap(
        X, X[:, 1:]
    ),
    r"x must have shape \(..., D\+1\) with D >= 1, got shape \[4, 1\]": lambda: lf.dist0(X[:, :1]),
    r"u must have shape \(..., D\) with D >= 1, got shape \[\]": lambda: lf.expmap0(X[0, 0]),
    r"y must have shape \(..., rows, D\+1\).*\[4\]": lambda: lf.pairwise_dist(X, Y[0]),
    r"y is on device meta but x is on device cpu": lambda: lf.logmap(X, X.to("meta")),
    r"t must be one value, or one per row.*\[4\]": lambda: lf.geodesic(X, X, torch.rand(4)),
    r"step has shape \[3, 1\]": lambda: lf.euler_step(X, X, torch.rand(3, 1)),
    r"curv must be one value, got shape \[4, 1\]": lambda: lf.dist0(X, torch.ones(4, 1)),
    r"min_radius must be non-negative and finite, got -1": lambda: lf.half_aperture(X, 1, -1),
    r"max_radius must be non-negative and finite, got -1": lambda: lf.expmap0(X, max_radius=-1),
    r"max_length must be non-negative and finite, got nan": lambda: lf.expmap(
        X, X, max_length=math.nan
    ),
    r"aperture_scale must be non-negative and finite, got -1": lambda: lf.entailment_loss(
        X, X, aperture_scale=-1
    ),
    r"k must be between 0 and the 6 rows of y, got 7": lambda: lf.nearest(X, Y, 7),
    r"diameter: x needs at least one point": lambda: lf.diameter(X[:0]),
    r"temperature must be positive and finite, got 0": lambda: loss(X, Y, temperature=0),
    r"reduction must be .* got 'avg'": lambda: loss(X, Y, reduction="avg"),
    r"label_smoothing must be .* got 1.5": lambda: loss(X, Y, label_smoothing=1.5),
    r"label_smoothing must be .* got a tensor": lambda: loss(X, Y, label_smoothing=X[0, 0]),
    r"target=None pairs row i .*\[6, 4\].*\[4, 4\]": lambda: loss(Y, X),
    r"symmetric=True pairs row i .*\[6, 4\].*\[4, 4\]": lambda: loss(Y, X, symmetric=True),
    r"symmetric=True .* target must be None": lambda: loss(X, X, LABELS, symmetric=True),
    r"target must have one label per row .*\[4\], got shape \[3\]": lambda: loss(X, Y, LABELS[:3]),
    r"target has the label 6 in row 3, but y has 6 rows": lambda: loss(X, Y, LABELS + 3),
    r"target has the label -1 in row 0": lambda: loss(X, Y, LABELS - 1),
    r"y has no rows": lambda: loss(X, Y[:0], LABELS),
    r"steps must be .* got -1": lambda: lf.rollout(field, X, Y, steps=-1),
    r"radius must be a number, got nan": lambda: lf.rollout(field, X, Y, radius=math.nan),
    r"prototypes needs at least one row": lambda: lf.rollout(field, X, Y[:0]),
    r"x0 and prototypes must have the same last": lambda: lf.rollout(field, X, Y[:, 1:]),
    r"prototypes has shape \[2, 3, 4\]": lambda: lf.rollout(field, X, Y.view(2, 3, 4)),
    r"result of field must have shape \[4, 4\], got shape \[4, 3\]": lambda: lf.rollout(
        lambda x, t: x[:, 1:], X, Y, radius=0.0
    ),
    r"Curvature: value must be positive and finite, got 0": lambda: lf.nn.Curvature(0),
}
BAD_TYPES = {
    r"dist: y must have dtype .* got torch.int64": lambda: lf.dist(X, X.long()),
    r"x must have dtype .* got torch.complex64": lambda: lf.dist0(X.to(torch.complex64)),
    r"x must be a dense tensor": lambda: lf.dist0(X.to_sparse()),
    r"logmap: y must be a tensor, got list": lambda: lf.logmap(X, X.tolist()),
    r"dist: y must be a tensor, got NoneType": lambda: lf.dist(X, None),
    r"x must be a tensor, got ndarray": lambda: lf.project(X.numpy()),
    r"curv must be a float or a tensor, got NoneType": lambda: lf.dist0(X, None),
    r"curv must be a float or a tensor, got Curvature": lambda: lf.dist0(X, lf.nn.Curvature()),
    r"target must have an integer dtype, got torch.float32": lambda: loss(X, Y, LABELS.float()),
    r"k must be an integer, got 0.5": lambda: lf.nearest(X, Y, 0.5),
    r"cond must be a tuple": lambda: lf.rollout(field, X, Y, cond=X),
}


@pytest.mark.parametrize("message", [*BAD_CALLS, *BAD_TYPES])
def test_message(message):
    with pytest.raises(ValueError if message in BAD_CALLS else TypeError, match=message):
        {**BAD_CALLS, **BAD_TYPES}[message]()


@pytest.mark.parametrize("op", [op for op in OPS if "k" in op.arguments], ids=repr)
@pytest.mark.parametrize("bad", [0.0, -2.0, math.nan, math.inf])
def test_bad_curvature_or_temperature(row_backend, op, bad):
    """A value that lives on a device gives NaN, since reading it would stall the stream."""
    for letter, name in (("k", "curv"), ("T", "temperature")):
        if letter not in op.arguments:
            continue
        inputs, at = op.inputs(), op.arguments.index(letter)
        message = f"{name} must be positive and finite, got {bad:g}"
        inputs[at] = bad
        with pytest.raises(ValueError, match=message):
            row_backend(op.fused, *inputs)
        inputs[at] = torch.tensor(bad)
        if row_backend.raises_on_values:
            with pytest.raises(ValueError, match=message):
                row_backend(op.fused, *inputs)
        else:
            assert row_backend(op.fused, *inputs).isnan().any()


@pytest.mark.parametrize("label", [6, -1, 2**40])
def test_a_bad_label_on_a_device_gives_nan(device_backend, label):
    target = torch.tensor([0, label, 2, 3])
    losses, found = gradients(lambda x: device_backend(loss, x, Y, target, reduction="none"), [X])
    assert losses.isnan().tolist() == [False, True, False, False]
    assert found[0].isnan().any(-1).tolist() == [False, True, False, False]


def test_another_torch_gets_both_versions_and_the_command(tmp_path):
    path = tmp_path / "build_info.json"
    with pytest.raises(ImportError, match="not built"):
        read_build(path)
    path.write_text(json.dumps({**BUILD, "torch": "2.0.1"}))
    with pytest.raises(ImportError, match=r"built for torch 2\.0\.1.*pip install") as error:
        read_build(path)
    assert torch.__version__ in str(error.value)


def test_build_info():
    info = lf.build_info()
    assert info["cpu_isa"] == info["cpu_isas"][0]
    assert info["cpu_isas"][-1] == "baseline"
    assert info["torch"].split(".")[:2] == torch.__version__.split(".")[:2]
    assert bool(info["cuda_archs"]) != bool(info["cpu_only_reason"])
