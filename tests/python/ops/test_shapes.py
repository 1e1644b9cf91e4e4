"""Broadcasting, strides, empty tensors, types, NaN and repeatability."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

import lorentzflow as lf
import reference as ref
from op_table import ALL_OPS, ANGLE_OPS, OPS, PAIR_OPS, ROW_OPS, op_named
from samples import assert_gradients, assert_relative, gradients, points


def assert_matches(backend, fused, reference, inputs):
    assert_relative(backend(fused, *inputs), reference(*inputs), 1e-10, 1e-10)
    assert_gradients(partial(backend, fused), reference, inputs, 1e-9)


@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
@pytest.mark.parametrize(
    "leads",
    [
        [(), (), ()],
        [(1,), (1,), (1,)],
        [(), (4,), (1,)],
        [(3, 1), (1, 4), (4,)],
        [(2, 1, 4), (3, 1), (2, 3, 4)],
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(backend, op, leads):
    inputs = [op.inputs(leads[k % 3], 3, torch.float64)[k] for k in range(len(op.arguments))]
    assert_matches(backend, op.fused, op.reference, inputs)


def test_a_parameter_can_add_leading_dimensions(row_backend):
    x, y = points(2, 4, 3, dtype=torch.float64)
    t = torch.rand(5, 1, 1, dtype=torch.float64)
    assert_matches(row_backend, lf.geodesic, ref.geodesic, [x, y, t])
    assert_matches(row_backend, lf.euler_step, ref.euler_step, [x[0], y[0], t])


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other row": lambda x: x.repeat_interleave(2, -2)[..., ::2, :],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "inside wider rows": lambda x: torch.nn.functional.pad(x, (3, 2))[..., 3:-2],
    "batch inside rows": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("op", OPS, ids=repr)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_nothing(backend, op, layout):
    inputs = op.inputs((2, 5), 3, device=backend.device)
    strided = [LAYOUTS[layout](x).requires_grad_() if x.dim() else x for x in inputs]
    dense = [x.detach().contiguous().requires_grad_() if x.dim() else x for x in strided]
    found, wanted = op.fused(*strided), op.fused(*dense)
    assert torch.equal(found, wanted)
    grad_output = torch.randn_like(found)
    grad_output = LAYOUTS[layout](grad_output) if grad_output.dim() > 1 else grad_output
    assert torch.equal(
        torch.autograd.grad(found, strided[0], grad_output)[0],
        torch.autograd.grad(wanted, dense[0], grad_output.contiguous())[0],
    )


@pytest.mark.parametrize("op", [op for op in PAIR_OPS if op.name != "diameter"], ids=repr)
@pytest.mark.parametrize("leads", [[(3,), (3,)], [(3,), ()], [(), (3,)], [(2, 1), (3,)]], ids=str)
def test_batch_dimensions_broadcast(pair_backend, op, leads):
    x, y = (points(*lead, 6, 4, dtype=torch.float64) for lead in leads)
    assert_matches(pair_backend, op.fused, op.reference, [x, y, *op.inputs(dtype=x.dtype)[2:]])


def test_batches_larger_than_a_panel(pair_backend):
    inputs = [points(3, 200, 5), points(3, 140, 5), torch.tensor(0.7)]
    assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, inputs)
    inputs = [points(50, 9, 5), points(50, 3, 5), torch.tensor(0.7)]
    assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, inputs)
    assert_relative(pair_backend(lf.diameter, inputs[0]), ref.diameter(inputs[0]), 1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_labels_with_batch_dimensions(pair_backend, shared):
    x = points(4, 1, 5, dtype=torch.float64)
    y = points(*(() if shared else (4,)), 6, 5, dtype=torch.float64)
    target = torch.tensor([[5], [0], [-100], [2]])
    for reduction in ("mean", "none"):
        options = {"target": target, "temperature": 0.3, "reduction": reduction}
        fused = partial(pair_backend, lf.info_nce, **options)
        assert_gradients(fused, partial(ref.info_nce, **options), [x, y], 1e-9)
        assert_relative(fused(x, y), ref.info_nce(x, y, **options), 1e-10)


@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
@pytest.mark.parametrize("lead", [(0,), (2, 0)], ids=str)
def test_no_rows(row_backend, op, lead):
    inputs = op.inputs(lead)
    result, found = gradients(partial(row_backend, op.fused), inputs)
    assert result.shape == op.reference(*inputs).shape
    assert all(g.shape == x.shape and not g.any() for g, x in zip(found, inputs, strict=True))


def test_no_pairs(pair_backend):
    x, none = points(3, 4), points(0, 4)
    for a, b in [(x, none), (none, x), (none, none)]:
        result, found = gradients(partial(pair_backend, lf.pairwise_dist), [a, b])
        assert result.shape == (len(a), len(b))
        assert not any(gradient.any() for gradient in found)
    assert pair_backend(lf.nearest, none, x, 2).indices.shape == (0, 2)
    assert pair_backend(lf.nearest, x, x, 0).values.shape == (3, 0)
    assert pair_backend(lf.diameter, x[:1]) == 0

    loss = partial(pair_backend, lf.info_nce, temperature=0.1)
    assert loss(none, x).isnan()  # as cross_entropy's mean of nothing is
    assert loss(none, x, reduction="sum") == 0
    assert loss(none, x, reduction="none").shape == (0,)
    assert loss(x[:1], x[1:2]) == 0
    result, found = gradients(partial(loss, target=torch.full((3,), -100)), [x, x])
    assert result.isnan()
    assert not any(gradient.any() for gradient in found)


@pytest.mark.parametrize("op", ROW_OPS, ids=repr)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_stays_in_its_row(row_backend, op, poison):
    inputs = op.inputs((20,))
    clean, clean_gradients = gradients(partial(row_backend, op.fused), inputs)
    others = torch.arange(20) != 7
    for k in (k for k, value in enumerate(inputs) if value.dim()):
        spoilt = [value.clone() for value in inputs]
        spoilt[k][7, -1] = poison
        result, found = gradients(partial(row_backend, op.fused), spoilt)
        assert not result[7].isfinite().all()
        assert torch.equal(result[others], clean[others])
        assert torch.equal(found[0][others], clean_gradients[0][others])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_stays_in_its_row_and_column(pair_backend, poison):
    x, y = points(100, 7), points(100, 7)
    clean = ref.pairwise_dist(x, y)
    x[3, 2] = y[0, 1] = poison
    spoilt = torch.zeros(100, 100, dtype=torch.bool)
    spoilt[3], spoilt[:, 0] = True, True
    found = pair_backend(lf.pairwise_dist, x, y)
    assert torch.equal(found.isnan(), spoilt)
    assert_relative(found[~spoilt], clean[~spoilt], 1e-4)

    values, indices = pair_backend(lf.nearest, x, y, 100)
    assert values[3].isnan().all()
    assert torch.equal(indices[3], torch.arange(100))
    assert (indices[4:, -1] == 0).all()
    assert values[4:, :-1].isfinite().all()
    assert pair_backend(lf.diameter, x).isnan()

    losses = partial(pair_backend, lf.info_nce, temperature=0.1, reduction="none")
    assert losses(x, y).isnan().all()
    assert losses(x[:99], y[1:]).isnan().nonzero().tolist() == [[3]]


def test_an_ignored_row_may_hold_anything(backend):
    x, y, target = points(9, 4), points(5, 4), torch.tensor([0, 1, 2, -100, 4, 0, 1, 2, 3])

    def loss(x, y, curv, temperature):
        return backend(lf.info_nce, x, y, target, curv=curv, temperature=temperature)

    scalars = torch.tensor([0.7, 0.2])
    wanted = gradients(loss, [x, y, *scalars])
    x[3] = math.nan
    torch.testing.assert_close(gradients(loss, [x, y, *scalars]), wanted)


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_a_points_time_is_never_read(row_backend, op):
    inputs = op.inputs()
    wanted = row_backend(op.fused, *inputs)
    ambient = op.name in ("inner", "project_tangent", "euler_step")
    timed = [
        k for k, kind in enumerate(op.arguments) if kind == "p" or (kind == "v" and not ambient)
    ]
    for k in timed:
        inputs[k][:, 0] = math.nan
    result, found = gradients(partial(row_backend, op.fused), inputs)
    assert torch.equal(result, wanted)
    assert not any(found[k][:, 0].any() for k in timed)


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_results_repeat_bit_for_bit(backend, op):
    inputs = op.inputs((150 if backend.simulated else 1500,), 70, device=backend.device)
    first = gradients(op.fused, inputs)
    torch.testing.assert_close(gradients(op.fused, inputs), first, rtol=0, atol=0)


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_any_one_input_may_be_the_only_one_with_a_gradient(backend, op):
    inputs = op.inputs(device=backend.device)
    _, wanted = gradients(lambda *x: op.fused(*x).sum(), inputs, torch.tensor(1.0))
    for k, value in enumerate(inputs):
        leaf = value.clone().requires_grad_()
        op.fused(*inputs[:k], leaf, *inputs[k + 1 :]).sum().backward()
        torch.testing.assert_close(leaf.grad, wanted[k])


def test_type_promotion(backend):
    x = points(4, 3).to(backend.device)
    scalar, per_row = torch.tensor(0.5, dtype=torch.float64), torch.rand_like(x[:, :1])
    assert lf.dist(x, x.double()).dtype == torch.float64
    assert lf.dist(x.half(), x.bfloat16()).dtype == torch.float32
    assert lf.geodesic(x.half(), x.half(), scalar, scalar).dtype == torch.float16
    assert lf.geodesic(x.half(), x.half(), per_row).dtype == torch.float32
    wanted = lf.dist0(x, 2.0)
    for curv in (2, np.float32(2), np.int64(2), torch.tensor(2), torch.full_like(x[:1, :1], 2)):
        assert torch.equal(lf.dist0(x, curv), wanted)


def test_a_cpu_scalar_works_beside_any_device(backend):
    x = points(4, 3)
    found = gradients(lambda k: lf.dist0(backend.put(x), k).cpu(), [torch.tensor(0.5)])
    wanted = gradients(lambda k: ref.dist0(x, k).float(), [torch.tensor(0.5)])
    torch.testing.assert_close(found, wanted)


def test_ties_go_to_the_lower_index(pair_backend):
    distinct = points(3, 6)
    y = distinct[torch.arange(600) % 3]
    values, indices = pair_backend(lf.nearest, torch.cat([distinct, points(20, 6)]), y, 5)
    assert torch.equal(indices - indices[:, :1], torch.arange(0, 15, 3).expand(23, 5))
    assert indices[:3, 0].tolist() == [0, 1, 2]
    assert not values[:3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("op", "dim"),
    [
        *itertools.product([lf.logmap, lf.euler_step, lf.pairwise_dist], [2, 5, 16, 65, 130]),
        (lf.pairwise_dist, 17),  # from 17 to 64, row ops sum transposed rows in another order
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_transposed_rows_give_the_same_bits(row_backend, op, dtype, dim):
    def run(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        result = row_backend(op, x, y, 0.01)
        return result, torch.autograd.grad(result.sum(), (x, y))

    x, y = points(2, 3, 37, dim).to(dtype)
    exact = {} if row_backend.name == "composite" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(run(x.mT.contiguous().mT, y.mT.contiguous().mT), run(x, y), **exact)


@pytest.mark.parametrize(("n", "m"), [(2, 600), (600, 2), (33, 300), (200, 47)])
@pytest.mark.parametrize("dim", [32, 40])
def test_thin_problems_across_tiles(pair_backend, n, m, dim):
    x, y = points(n, dim, radius=4.0), points(m, dim, radius=4.0)
    y[-1] = x[-1] * 1.01  # recomputed, in the last tile of each side
    inputs = [x, y, torch.tensor(0.5)]
    assert_relative(pair_backend(lf.pairwise_dist, *inputs), ref.pairwise_dist(*inputs), 1e-4)
    assert_gradients(partial(pair_backend, lf.pairwise_dist), ref.pairwise_dist, inputs)


@pytest.mark.parametrize(("n", "m"), [(1, 30), (3, 270), (270, 4), (7, 8), (200, 8)])
@pytest.mark.parametrize("dim", [130, 2100])
def test_a_few_long_rows_on_one_side(row_backend, n, m, dim):
    x, y = points(n, dim, radius=4.0), points(m, dim, radius=4.0)
    y[-1] = x[-1] * 1.01
    for fused, wanted in ((lf.pairwise_dist, ref.pairwise_dist), (nearest_two, sorted_two)):
        assert_relative(row_backend(fused, x, y), wanted(x, y), 1e-4)


def nearest_two(x, y):
    return lf.nearest(x, y, 2).values


def sorted_two(x, y):
    return ref.pairwise_dist(x, y).sort().values[:, :2]


@pytest.mark.parametrize("k", [1, 9, 40, 300])
@pytest.mark.parametrize("radius", [1e-3, 9.0])
def test_nearest_over_many_tiles(row_backend, k, radius):
    x, y = points(19, 3, radius=radius), points(1100, 3, radius=radius)
    y[700:720] = y[:20]
    values, indices = row_backend(lf.nearest, x, y, k)
    wanted = row_backend(lf.pairwise_dist, x, y).sort(stable=True)
    assert torch.equal(values, wanted.values[:, :k])
    assert torch.equal(indices, wanted.indices[:, :k]) or row_backend.name == "composite"


@pytest.mark.parametrize("name", ["dist", "tangent_inner", "dist0", "exterior_angle"])
@pytest.mark.parametrize(("lead", "dim"), [((300,), 17), ((3, 37), 130), ((5,), 1500)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_numbers_from_transposed_rows(row_backend, name, lead, dim, dtype):
    op = next(op for op in ROW_OPS if op.name == name)
    *rows, curv = op.inputs(lead, dim, torch.float64)
    # These cancel, and are read a second time.
    rows[-1][..., ::3, :] = rows[0][..., ::3, :] + rows[-1][..., ::3, :] / 16
    rows = [LAYOUTS["transposed"](x.to(dtype)) for x in rows]
    bound = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float64: 1e-12}[dtype]
    wanted = op.reference(*rows, curv)
    assert_relative(row_backend(op.fused, *rows, curv), wanted, bound, bound * wanted.abs().mean())


@pytest.mark.parametrize("dim", [33, 128, 150, 513])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_rows_bits_do_not_depend_on_its_address(row_backend, dim, dtype):
    # With an odd width, the copies of a row start at every offset within a cache line.
    copies = torch.zeros(2, 33, (dim + 1) | 1, dtype=dtype, device=row_backend.device)
    rows = copies[..., : dim + 1].copy_(points(2, 1, dim))
    x, y = (side.detach().requires_grad_() for side in rows)
    result = lf.logmap(x, y)
    found = torch.autograd.grad(result, (x, y), torch.randn_like(result[0]).expand_as(result))
    for each in (lf.dist(x, y), result, *found):
        assert (each == each[0]).all() or row_backend.name == "composite"


@pytest.mark.parametrize("dim", [3, 40, 700])
def test_rows_too_many_for_the_caches_give_the_same_bits(dim):
    x, y = points(2, 1_500_000 // dim, dim)
    grad_output = torch.randn_like(x)
    whole, (of_x, of_y) = gradients(lf.logmap, [x, y], grad_output)
    for part in (slice(50), slice(-1001, None)):
        wanted = gradients(lf.logmap, [x[part], y[part]], grad_output[part])
        torch.testing.assert_close((whole[part], (of_x[part], of_y[part])), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dist", "transport", "project_tangent"])
@pytest.mark.parametrize("dim", [2, 40])
@pytest.mark.parametrize(
    "leads",
    [
        [(), (1000,), (1000,)],
        [(40, 1), (50,), (40, 50)],
        [(70,), (30, 70), (1,)],
        [(3, 1, 9), (3, 40, 9), (40, 1)],
    ],
    ids=str,
)
def test_gradients_of_widely_broadcast_inputs(row_backend, name, dim, leads):
    op = next(op for op in ROW_OPS if op.name == name)
    inputs = [op.inputs(leads[k % 3], dim, torch.float64)[k] for k in range(len(op.arguments))]
    fused = partial(row_backend, op.fused)
    for dtype, bound in ((torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 2**-7)):
        rows = [x.to(dtype) for x in inputs[:-1]]
        grad_output = torch.rand_like(op.reference(*inputs)).to(dtype)
        assert_gradients(fused, op.reference, [*rows, inputs[-1]], bound, grad_output)


@pytest.mark.parametrize("op", [op_named("exterior_angle"), *ANGLE_OPS], ids=repr)
def test_equal_rows_in_two_layouts_have_no_angle(row_backend, op):
    def own_angles(x, y):
        angles = row_backend(op.fused, x, y, 0.3)
        return angles if angles.dim() == 1 else angles.diagonal()

    x = points(20, 33)
    angles, found = gradients(own_angles, [x, LAYOUTS["transposed"](x)])
    assert not angles.any()
    assert not any(gradient.any() for gradient in found)


def test_rounding_does_not_share_out_the_gradient_of_a_diameter(backend):
    x = lf.expmap0(1.3 * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -0.996]])).bfloat16()
    result, (found,) = gradients(partial(backend, lf.diameter), [x])
    assert result.dtype == torch.bfloat16
    assert found.any(-1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("op", [PAIR_OPS[0], *ANGLE_OPS], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_matrix_of_grad_output_gradients(pair_backend, op, dtype):
    inputs = [points(37, 9).to(dtype), points(275, 9).to(dtype), torch.tensor(0.7)]
    shape = op.reference(*inputs).shape
    grad_output = LAYOUTS["inside wider rows"](torch.rand(shape).to(dtype))
    assert_gradients(partial(pair_backend, op.fused), op.reference, inputs, 2**-7, grad_output)
