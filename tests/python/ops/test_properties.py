"""Every op on random shapes, strides, types and values, against its float64 reference.

LORENTZFLOW_TEST_EXAMPLES multiplies the number of examples. A failure names its seed.
"""

import math
import os
from functools import reduce

import pytest
import torch

from random_calls import CALLS, PAIR_CALLS, ROW_CALLS
from random_inputs import Draw
from samples import assert_within

SCALE = float(os.environ.get("LORENTZFLOW_TEST_EXAMPLES", "1"))


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def described(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{value.dtype} {list(value.shape)}, strides {value.stride()}"


def error_of(found, wanted):
    """0 where both overflow, or both are NaN, as the mean of nothing is."""
    assert found.shape == wanted.shape
    same = (found == wanted.to(found.dtype)) | (found.isnan() & wanted.isnan())
    return torch.where(same, 0, found.double() - wanted.double())


def by_row(flags):
    return flags.any(-1, True).expand_as(flags) if flags.dim() > 1 else flags


class Trial:
    """A random call. Each run gives a dict of its results and of some inputs' gradients."""

    def __init__(self, backend, name, seed):
        work = 200_000 / (1 if name in PAIR_CALLS else 8) / (10 if backend.simulated else 1)
        self.backend, self.draw, self.grad_output = backend, Draw(seed, work), []
        self.call = CALLS[name](self.draw)
        floats = {k: x for k, x in enumerate(self.call.inputs) if is_float(x)}
        self.learnt = [k for k in floats if self.call.differentiable and self.draw.chance(0.7)]
        self.dtype = reduce(torch.promote_types, [x.dtype for x in floats.values() if x.dim()])
        self.precision = 1e-9 if self.dtype == torch.float64 else 1e-4
        if self.call.rounds_on_the_way:
            self.precision += 4 * max(torch.finfo(x.dtype).eps for x in floats.values())

    def fused(self, inputs):
        return self._run(lambda *x: self.call.fused(*map(self.backend.put, x)), inputs)

    def reference(self, inputs):
        return self._run(self.call.reference, [x.double() if is_float(x) else x for x in inputs])

    def _run(self, function, inputs):
        leaves = {k: inputs[k].detach().requires_grad_() for k in self.learnt}
        results = function(*(leaves.get(k, x) for k, x in enumerate(inputs)))
        results = [x.cpu() for x in (results if isinstance(results, tuple) else [results])]
        found = {("result", k): x.detach() for k, x in enumerate(results)}
        if not leaves:
            return found
        if not self.grad_output:
            self.grad_output = [self.draw.strided(torch.randn_like(x), x.dim()) for x in results]
        pairs = zip(results, self.grad_output, strict=True)
        results, grad_output = zip(
            *((x, u.to(x)) for x, u in pairs if x.requires_grad), strict=True
        )
        gradients = torch.autograd.grad(results, list(leaves.values()), grad_output)
        return found | {("gradient", k): x for k, x in zip(leaves, gradients, strict=True)}

    def bound(self, key, found, wanted):
        """The error of computing a row from terms of about 1, and of rounding it once."""
        if not found.is_floating_point() or found.numel() == 0:
            return 0
        size, limits = wanted.abs().nan_to_num(0, 0), torch.finfo(found.dtype)
        scale = size.amax(-1, True) if size.dim() > 1 else size
        if self.call.rounds_on_the_way:
            scale = size.max()
        terms = self.grad_output[0].numel() / found.numel() if key[0] == "gradient" else 1
        computing = self.precision * (scale + max(terms, 1) ** 0.5 / 4)
        if key[0] == "gradient" and self.backend.is_gpu and "gemm" not in self.backend.name:
            computing *= 10  # the contract's 1e-3, for products from tensor cores
        return computing + limits.eps / 2 * (size + limits.tiny)

    def assert_right(self, key, found, wanted, where=True):
        error = torch.where(torch.as_tensor(where), error_of(found, wanted), 0)
        try:
            assert_within(error, self.bound(key, found, wanted))
        except AssertionError as failure:
            raise AssertionError(f"{key}: {failure}") from None


def ordinary_values(trial):
    inputs = trial.call.inputs
    before = [x.clone() if is_float(x) else x for x in inputs]
    found, wanted = trial.fused(inputs), trial.reference(inputs)
    narrowest = torch.float32 if trial.call.at_least_float32 else trial.dtype
    assert found["result", 0].dtype == torch.promote_types(trial.dtype, narrowest)
    for key in found:
        trial.assert_right(key, found[key], wanted[key])
    assert all(torch.equal(x, y) for x, y in zip(before, inputs, strict=True) if is_float(x))


def one_extreme_row(trial):
    """What does not depend on the row is right. What does is right, or else visibly not."""
    draw, inputs = trial.draw, trial.call.inputs
    spoilable = [k for k, x in enumerate(inputs) if is_float(x) and x.dim() and x.numel()]
    if not spoilable:
        return ordinary_values(trial)
    at = draw.choice(spoilable)
    values, limits = inputs[at], torch.finfo(inputs[at].dtype)
    row = tuple(map(draw.randrange, values.shape[:-1]))
    place = (*row, -1) if draw.chance(0.5) or not row else row

    def scaled(factor, dtype=values.dtype):
        changed = values.to(dtype, copy=True)
        changed[place] = factor * values[place].double()
        return [*inputs[:at], changed, *inputs[at + 1 :]]

    tiny = draw.choice([0.0, 1e-12, 1e-21, limits.tiny, limits.tiny / 64])
    large = trial.call.largest ** draw.uniform(0.3, 1)
    factor = draw.choice([tiny, tiny, large, 1e30, limits.max, math.inf, math.nan, math.nan])
    spoilt = scaled(factor)
    found, wanted, clean = trial.fused(spoilt), trial.reference(spoilt), trial.reference(inputs)

    others = [wanted, *(trial.reference(scaled(other)) for other in (math.nan, -99))]
    depends = {
        key: by_row(sum(error_of(other[key], clean[key]).abs() for other in others) != 0)
        for key in found
    }
    if at in trial.learnt:
        depends["gradient", at] = depends["gradient", at].clone()
        depends["gradient", at][row] = True
    if trial.call.takes_decisions:
        depends = dict.fromkeys(found, depends["result", 1][:, :1])
    for key in found:
        trial.assert_right(key, found[key], clean[key], ~depends[key])
    if trial.call.takes_decisions:
        return None

    results = [key for key in found if key[0] == "result"]
    if math.isnan(factor):
        one_row = all(x.dim() <= 1 for x in inputs if is_float(x))
        for key in results:
            shown = found[key].isnan().any() if one_row else by_row(found[key].isnan())
            assert not (wanted[key].isnan() & ~shown).any(), "NaN is lost"
    elif factor == tiny:
        # A row whose square underflows may count as 0.
        flushed = trial.reference(scaled(0.0))
        for key in results:
            ours, exact, zero = found[key], wanted[key], flushed[key]
            nearer = error_of(ours, exact).abs() <= error_of(ours, zero).abs()
            trial.assert_right(key, ours, torch.where(nearer, exact, zero))
        for key in found.keys() - results:
            assert (found[key].isfinite() | ~wanted[key].to(found[key].dtype).isfinite()).all(), key
    elif factor == large and not trial.call.rounds_on_the_way:
        # Far out, allow for what a few roundings of the inputs would change.
        noise = trial.precision / 10
        nudged = trial.reference(
            [x * (1 + noise * torch.randn(x.shape).double()) if is_float(x) else x for x in spoilt]
        )
        for key in results:
            steady = error_of(nudged[key], wanted[key]).abs() <= trial.bound(
                key, found[key], wanted[key]
            )
            trial.assert_right(
                key, found[key], wanted[key], ~by_row(~(found[key].isfinite() & steady))
            )
    return None


def check_examples(check, backend, name, count):
    """The back ends other than the two real ones get fewer examples, and each has its own."""
    for index in range(math.ceil(SCALE * count / (1 if backend.name in ("cpu", "cuda") else 5))):
        seed = f"{check.__name__} {name} {backend.name} {index}"
        trial = Trial(backend, name, seed)
        try:
            check(trial)
        except Exception as error:
            inputs = "\n".join(map(described, trial.call.inputs))
            raise AssertionError(f"seed {seed!r}: {error}\n{inputs}") from error


@pytest.mark.parametrize("check", [ordinary_values, one_extreme_row])
@pytest.mark.parametrize("name", ROW_CALLS)
def test_row_ops(row_backend, name, check):
    check_examples(check, row_backend, name, 25)


@pytest.mark.parametrize("check", [ordinary_values, one_extreme_row])
@pytest.mark.parametrize("name", PAIR_CALLS)
def test_pair_ops(pair_backend, name, check):
    check_examples(check, pair_backend, name, 40)
