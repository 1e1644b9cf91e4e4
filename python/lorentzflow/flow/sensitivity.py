"""How much an output map magnifies an integration error, and the bound that follows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lorentzflow._checks import require_batch, require_count
from lorentzflow._fields import FieldCaller
from lorentzflow._native import Scalar
from lorentzflow.flow.paths import Lengths, distance


@torch.no_grad()
def output_gain(
    output_map: Callable[[Tensor], Tensor],
    z: Tensor,
    *,
    probes: int = 4,
    eps: float = 0.01,
    exact: bool = False,
    lengths: Lengths = None,
    norm: str = "euclidean",
    generator: torch.Generator | None = None,
) -> Tensor:
    """``(B,)``: the mean of ``‖F(z + eps·v) − F(z)‖ / eps`` over random unit probes ``v``.

    This is nearer a Frobenius norm over √dimension than an operator norm, so compare gains only
    within one model.

    Args:
        output_map: F, from ``(B, ...)`` to ``(B, ...)``; it must treat samples independently.
        exact: take ``‖J v‖`` by forward-mode differentiation, with the same probes.
        lengths: with ``norm``, how outputs are measured; see :func:`path_stats`.
    """
    require_batch("output_gain", "z", z)
    require_count("output_gain", "probes", probes)
    if not 0 < eps < math.inf:
        raise ValueError(f"output_gain: eps must be positive and finite, got {eps}")
    if z.dtype.itemsize < 4 and not exact:
        raise TypeError(
            f"output_gain: z has dtype {z.dtype}, which rounds a probe away; "
            "use float32 or exact=True"
        )
    mapped = FieldCaller("output_gain", "output_map", output_map)
    base = mapped(z).clone()  # the map may return one buffer every time
    if base.dtype.itemsize < 4 and not exact:
        raise TypeError(
            f"output_gain: output_map returns dtype {base.dtype}, which rounds a probe away; "
            "use float32 or exact=True"
        )
    device = z.device if generator is None else generator.device
    gains = []
    for _ in range(probes):
        v = torch.randn(z.shape, dtype=z.dtype, device=device, generator=generator).to(z.device)
        v /= distance(v, torch.zeros_like(v)).view(-1, *[1] * (z.dim() - 1))
        if exact:
            with torch.inference_mode(False), torch.no_grad():  # or jvp would give zeros
                change = torch.func.jvp(mapped, (z.clone(),), (v.clone(),))[1]
            gains.append(distance(change, torch.zeros_like(change), lengths, norm=norm))
        else:
            gains.append(distance(mapped(z + eps * v), base, lengths, norm=norm) / eps)
    return torch.stack(gains).mean(0)


def euler_bound(dt: Scalar, lipschitz: Scalar, acceleration: Scalar, gain: Scalar = 1.0) -> Tensor:
    """``gain · dt/2 · (e^L − 1)/L · acceleration``: the most that Euler's method errs over [0, 1].

    The arguments broadcast, and the result is float64. It is a bound only if they are: the
    estimates of :func:`output_gain` and :func:`path_stats` can fall short.

    Args:
        dt: the step size.
        lipschitz: L, the field's Lipschitz constant in ``z``.
        acceleration: the supremum of ``‖d²z/dt²‖`` along the exact path.
        gain: the largest operator norm of the output map between the two endpoints.
    """
    given = {"dt": dt, "lipschitz": lipschitz, "acceleration": acceleration, "gain": gain}
    for name, value in given.items():
        if not isinstance(value, Tensor) and not value >= 0:
            raise ValueError(f"euler_bound: {name} must not be negative, got {value}")
    wide = (torch.as_tensor(value, dtype=torch.float64) for value in given.values())
    step, rate, curve, factor = (torch.where(value >= 0, value, math.nan) for value in wide)
    stability = torch.where(rate == 0, 1.0, rate.expm1() / torch.where(rate == 0, 1.0, rate))
    return factor * step / 2 * stability * curve
