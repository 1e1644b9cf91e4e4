"""torch.ops.lorentzflow, called directly: each op's valid call, with one thing changed."""

import math
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lorentzflow as lf
from lorentzflow import compat, flow, motion
from lorentzflow._native import WITH_TIME, call
from op_table import ALL_OPS
from samples import points

FORWARD, BACKWARD = torch.ops.lorentzflow.forward, torch.ops.lorentzflow.backward
# The forward op names what is wrong. The backward op, which only autograd calls, may leave that to
# the PyTorch ops that it uses.
REFUSALS = {
    FORWARD: (ValueError, TypeError),
    BACKWARD: (ValueError, TypeError, RuntimeError, IndexError),
}


def call_every_op():
    for op in ALL_OPS:
        op.fused(*(x.requires_grad_() for x in op.inputs()))
    x, y, labels = points(4, 3), points(4, 3), torch.tensor([1, 0, 3, 3])
    lf.info_nce(x, y, labels, temperature=0.5, reduction="none")
    lf.rollout(lambda x, t: y, x, y, steps=1, radius=0.0)
    compat.meru.pairwise_inner(x, y)
    compat.meru.exp_map0(x)
    call("scaled_expmap0", (x,), (0.7, 0.5), WITH_TIME)
    for name in ("keep_tangent", "geodesic_velocity", "geodesic_with_velocity"):
        call(name, (x, y), (0.7, 0.01), WITH_TIME)

    clips = torch.randn(3, 2, 4, 5, 3)
    flow.guided_step(*clips, torch.rand(2), 2.0, 0.5)
    for lengths in (None, [4, 2]):
        flow.path_stats(clips, lengths)
        flow.distance(*clips[:2], lengths)
        tracker = flow.PathTracker(lengths)
        tracker.update(clips[0])
        tracker.result()
        motion.mpjpe(*clips[:2], lengths)
        motion.rms(*clips[:2], lengths)
    for statistic in (None, torch.rand(8)):
        motion.recover_from_ric(torch.randn(2, 4, 8), 2, mean=statistic, std=statistic)


@cache
def valid_calls():
    """By op name, the arguments of `forward` as the public functions pass them."""
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is FORWARD.default:
                calls.setdefault(args[0], (args[0], [x.detach() for x in args[1]], *args[2:]))
            return function(*args, **(kwargs or {}))

    torch.manual_seed(0)
    with Recorder():
        call_every_op()
    return calls


every_op = pytest.mark.parametrize("name", valid_calls())


# Exported programs hold these calls, so an op may be added here but never moved. The key counts
# tensors, numbers, settings and outputs.
RELEASED = {
    (1, 0, 2, 1): "path_stats",
    (1, 0, 3, 2): "recover_from_ric",
    (1, 1, 2, 1): "project; expmap0; logmap0; dist0; to_poincare; from_poincare",
    (1, 2, 2, 1): "half_aperture; clamped_expmap0; scaled_expmap0",
    (2, 0, 1, 1): "mpjpe; rms",
    (2, 0, 2, 1): "distance; path_stats with lengths",
    (2, 1, 2, 1): "inner; project_tangent; expmap; logmap; dist; sqdist; exterior_angle; "
    "pairwise_dist; pairwise_angle; pairwise_score; pairwise_inner",
    (2, 1, 3, 2): "nearest; diameter",
    (2, 2, 2, 1): "geodesic; euler_step; entailment_loss; keep_tangent; geodesic_velocity; "
    "geodesic_with_velocity",
    (2, 3, 1, 3): "rollout",
    (2, 3, 6, 5): "info_nce",
    (3, 0, 1, 1): "mpjpe with lengths; rms with lengths",
    (3, 0, 2, 1): "PathTracker; distance with lengths",
    (3, 0, 3, 2): "recover_from_ric with mean and std",
    (3, 1, 2, 1): "tangent_inner; transport",
    (3, 3, 1, 1): "guided_step",
    (3, 3, 6, 2): "info_nce with target",
    (3, 6, 2, 7): "alignment_loss",
    (4, 0, 2, 1): "PathTracker with lengths",
    (5, 3, 1, 3): "rollout step",
    (5, 4, 2, 6): "flow_loss",
}


def test_released_ops_keep_their_arguments_and_outputs():
    def counts(name, inputs, numbers, settings):
        outputs = FORWARD(name, inputs, numbers, settings)
        return len(inputs) - settings[0].bit_count(), len(numbers), len(settings), len(outputs)

    wanted = {name: key for key, names in RELEASED.items() for name in names.split("; ")}
    assert {name: counts(*call) for name, call in valid_calls().items()} == wanted


def other_tensors(x):
    yield from (x.to(dtype) for dtype in (torch.float64, torch.half, torch.int32, torch.bool))
    yield x.to(torch.cfloat).conj()
    yield from (x.to("meta"), x.to_sparse(), x[None], x[..., None], x.new_ones(()), x.new_ones(0))
    for dim in range(x.dim()):
        yield from (
            x.narrow(dim, 0, 0),
            x.narrow(dim, 0, min(1, x.size(dim))),
            torch.cat([x, x], dim),
        )
    if not x.is_floating_point():
        yield from (torch.full_like(x, value) for value in (-7, 1000, 2**62))


def other_lists(values, others):
    """Shorter, longer, and with each entry replaced by each of `others(entry)`."""
    if values:
        yield from ([], values[:-1], [*values, values[-1]])
    for k, value in enumerate(values):
        for other in others(value):
            yield [*values[:k], other, *values[k + 1 :]]


def other_calls(name, inputs, numbers, settings):
    for other in other_lists(inputs, other_tensors):
        yield name, other, numbers, settings
    for other in other_lists(numbers, lambda _: [0.0, -1.0, math.nan, math.inf]):
        yield name, inputs, other, settings
    for other in other_lists(settings, lambda _: [0, 1, 2, -1, 2**31, 2**63 - 1, -(2**63)]):
        yield name, inputs, numbers, other
    for k in range(len(numbers) + 1):  # one more of the numbers is said to be a tensor
        yield name, [*inputs, torch.tensor(0.5)], numbers, [settings[0] | 1 << k, *settings[1:]]


def outcome(op, *arguments):
    """The outputs, or None if the op refuses."""
    try:
        return op(*arguments)
    except (*REFUSALS[op], NotImplementedError) as error:
        # The simulated GPU leaves PyTorch's own ops to the CPU, which raises where a GPU asserts.
        asserts = "index out of range" in str(error) and lf.build_info()["cpu_isa"] == "simulated"
        if asserts or "INTERNAL ASSERT" in str(error):
            raise
        return None


def layouts(tensors):
    return [(x.shape, x.dtype) for x in tensors]


def backward_of(arguments):
    """The further arguments of `backward`, for every gradient."""
    result, *saved = FORWARD(*arguments)
    wanted = sum(x.is_floating_point() << k for k, x in enumerate(arguments[1]))
    return torch.ones_like(result), saved, wanted


def assert_gradients_fit(found, inputs, wanted):
    if found is not None:
        assert layouts(found) == layouts(x for k, x in enumerate(inputs) if wanted >> k & 1)


@every_op
def test_other_arguments_are_refused_or_give_the_promised_shapes(backend, name):
    def placed(tensors):
        return [x if x.is_meta else backend.put(x) for x in tensors]

    valid = valid_calls()[name]
    upstream, saved, wanted = backward_of((name, placed(valid[1]), *valid[2:]))
    for _, inputs, *rest in other_calls(*valid):
        inputs = placed(inputs)
        found = outcome(FORWARD, name, inputs, *rest)
        if found is not None:
            promised = FORWARD(name, [x.to("meta") for x in inputs], *rest)
            assert layouts(found) == layouts(promised)
        found = outcome(BACKWARD, name, inputs, *rest, upstream, saved, wanted)
        assert_gradients_fit(found, inputs, wanted)


@every_op
def test_other_gradients_and_saved_tensors_are_refused_or_fit(backend, name):
    _, inputs, *rest = valid_calls()[name]
    arguments = (name, list(map(backend.put, inputs)), *rest)
    upstream, saved, wanted = backward_of(arguments)
    for other in other_lists([upstream, *saved], other_tensors):
        found = outcome(BACKWARD, *arguments, other[0] if other else None, other[1:], wanted)
        assert_gradients_fit(found, inputs, wanted)
    for mask in (0, -1, 2**62, -(2**63), *(1 << k for k in range(len(inputs) + 1))):
        assert_gradients_fit(outcome(BACKWARD, *arguments, upstream, saved, mask), inputs, mask)


LAZY_VIEWS = {
    "negative": lambda x: torch.complex(x, -x).conj().imag,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
}


@every_op
@pytest.mark.parametrize("view", LAZY_VIEWS)
def test_a_lazy_view_is_read_as_its_values(name, view):
    """These tensors' memory does not hold their values: it has the other sign, or is missing."""
    _, inputs, *rest = valid_calls()[name]
    upstream, saved, wanted = backward_of((name, inputs, *rest))

    def both_ways(*tensors):
        given, (upstream, *saved) = list(tensors[: len(inputs)]), tensors[len(inputs) :]
        backward = outcome(BACKWARD, name, given, *rest, upstream, saved, wanted)
        return outcome(FORWARD, name, given, *rest), backward

    tensors = [*inputs, upstream, *saved]
    for k, x in enumerate(tensors):
        if x.is_floating_point():
            lazy = LAZY_VIEWS[view](x)
            plain = x if view == "negative" else torch.zeros_like(x)
            found, expected = (both_ways(*tensors[:k], y, *tensors[k + 1 :]) for y in (lazy, plain))
            torch.testing.assert_close(found, expected, equal_nan=True)
