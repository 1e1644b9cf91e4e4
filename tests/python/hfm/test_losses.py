from functools import partial

import pytest
import torch

import lorentzflow as lf
import reference as ref
from op_table import HFM_OPS
from samples import assert_gradients, assert_relative, assert_within, gradients, points
from transforms import TRANSFORMS


@pytest.mark.small
@pytest.mark.parametrize(("rows", "dim"), [(4, 2), (32, 33), (70, 512)])
@pytest.mark.parametrize("op", HFM_OPS, ids=repr)
def test_values_and_gradients(pair_backend, op, rows, dim):
    for dtype, bound in ((torch.float32, 1e-3), (torch.float64, 1e-9)):
        inputs = op.inputs((rows,), dim, dtype)
        assert_relative(pair_backend(op.fused, *inputs), op.reference(*inputs), bound / 10)
        assert_gradients(partial(pair_backend, op.fused), op.reference, inputs, bound)


def test_flow_loss_far_from_the_origin(backend):
    x, prototypes, target = points(32, 64, radius=6.0), points(10, 64), torch.randint(10, (32,))
    x_next = ref.geodesic(x, prototypes[target], 0.1).float()
    f = torch.randn(32, 65) / x[:, :1] / 8

    def total(module, *inputs):
        return module.flow_loss(
            *inputs, target.to(inputs[0].device), step=0.1, curv=1.0, temperature=0.05
        )[0]

    fused, inputs = partial(backend, partial(total, lf.hfm)), [x, f, x_next, prototypes]
    assert_relative(fused(*inputs), total(ref, *inputs), 1e-4)
    assert_gradients(fused, partial(total, ref), inputs)


def test_training_pairs_lie_one_step_apart(backend):
    x0, x1, t = points(9, 5, radius=4.0), points(9, 5), 0.9 * torch.rand(9, 1)
    x0, x1, t = map(backend.put, (x0, x1, t))
    for time, step in ((t, 0.1), (t[0, 0], t / 10)):
        now, later = lf.hfm.training_pair(x0, x1, time, step, 0.5)
        assert torch.equal(now, lf.geodesic(x0, x1, time, 0.5))
        assert_within(
            lf.dist(now, later, 0.5)[:, None] - step * lf.dist(x0, x1, 0.5)[:, None], 1e-4
        )


def test_bad_input():
    x, y, target = points(4, 3), points(2, 3), torch.tensor([0, 1, 0, 1])
    flow = partial(lf.hfm.flow_loss, step=0.1, temperature=0.1)
    align = partial(lf.hfm.alignment_loss, image_scale=1.0, text_scale=0.5, temperature=0.1)
    for message, call in {
        r"x_next must have the shape of x, \[4, 4\], got \[2, 4\]": lambda: flow(
            x, x, y, y, target
        ),
        r"target has the label -100": lambda: flow(x, x, x, y, target - 100),
        r"target has the label 2": lambda: align(x, y, target + 1),
        r"one label per row of x, shape \[4\], got shape \[3\]": lambda: align(x, y, target[:3]),
        r"features must have two dimensions": lambda: align(x[None], y, target),
        r"text_scale must be positive and finite, got 0": lambda: align(x, y, target, text_scale=0),
        r"scale must be non-negative": lambda: align(x, y, target, text_scale=torch.tensor(-0.5)),
        r"scale must be one value": lambda: align(x, y, target, image_scale=x[:, :1]),
        r"step must be one value, or one per row": lambda: flow(x, x, x, y, target, step=y[:, :1]),
        r"t must have shape \(..., 1\)": lambda: lf.hfm.training_pair(x, x, torch.rand(4), 0.1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def flow_terms(module, *inputs):
    *rows, step, curv, temperature = inputs
    target = torch.arange(len(rows[0]), device=step.device)
    return module.flow_loss(*rows, target, step=step, curv=curv, temperature=temperature)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)], ids=str)
def test_any_of_the_terms_may_be_the_loss(backend, used):
    def loss(module, *inputs):
        terms = flow_terms(module, *inputs)
        return sum(terms[k] for k in used) + 0 * sum(each.sum() for each in inputs)

    inputs = HFM_OPS[0].inputs(dtype=torch.float64)
    found = gradients(partial(backend, loss, lf.hfm), inputs)
    wanted = gradients(partial(loss, ref), inputs)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda f: f.__name__)
def test_the_total_alone_under_each_transform(transform):
    inputs = HFM_OPS[0].inputs(dtype=torch.float64)
    found, wanted = (transform(lambda *x, m=m: flow_terms(m, *x)[0], inputs) for m in (lf.hfm, ref))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("records", [False, True])
def test_a_term_may_be_changed_in_place(records):
    inputs = [value.requires_grad_(records) for value in HFM_OPS[0].inputs()]
    wanted = flow_terms(lf.hfm, *inputs)
    total, step, decoupling = flow_terms(lf.hfm, *inputs)
    total *= 2
    assert (total, step, decoupling) == (2 * wanted.total, wanted.step, wanted.decoupling)
    if records:
        found, once = (torch.autograd.grad(loss, inputs) for loss in (total, wanted.total))
        torch.testing.assert_close(found, [2 * gradient for gradient in once])
