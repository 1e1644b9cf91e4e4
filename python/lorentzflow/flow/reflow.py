"""Training pairs for reflow, which straightens a field by teaching it its own endpoints."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorentzflow._checks import described, require_batch, require_count
from lorentzflow._native import Scalar
from lorentzflow.flow._conditions import Cond, entries, paired, require_arguments
from lorentzflow.flow._velocity import Field, Guidance
from lorentzflow.flow.guidance import Student, built_in_guidance, students_called
from lorentzflow.flow.sampling import sample


class ReflowPairs(NamedTuple):
    """Each noise, the teacher's sample from it, and the guidance that the samples contain."""

    noise: Tensor
    samples: Tensor
    guidance: float
    """Of a function of time, the value furthest from 1."""

    def student(self, field: Field) -> Student:
        """Wraps the field that learns these pairs, so that it is never guided a second time."""
        return Student(field, self.guidance)


def reflow_pairs(
    field: Field,
    noise: Tensor,
    *,
    guidance: Guidance = 1.0,
    cond: Cond = (),
    null_cond: Cond | None = None,
    batch_size: int = 256,
    **options: Any,
) -> ReflowPairs:
    """Runs :func:`sample`, with its ``options``, on ``batch_size`` rows of ``noise`` at a time.

    Each tensor in ``cond`` has one entry per row of ``noise``.
    """
    op = "reflow_pairs"
    require_batch(op, "noise", noise)
    require_count(op, "batch_size", batch_size)
    require_arguments(op, "cond", cond)
    for key, extra in entries(cond).items():
        if isinstance(extra, Tensor) and extra.shape[:1] != noise.shape[:1]:
            raise ValueError(
                f"{op}: cond[{key!r}] must have one entry for each of the {len(noise)} "
                f"noises, got {described(extra)}"
            )
    used: list[Scalar] = [1.0 if callable(guidance) else guidance]

    def noted(t: float) -> Scalar:
        used.append(guidance(t))  # type: ignore[operator]
        return used[-1]

    def run(rows: slice) -> Tensor:
        def rows_of(source: Cond) -> Cond:
            return paired(op, cond, source, len(noise), lambda _, own: own[rows])

        return sample(
            field,
            noise[rows],
            guidance=noted if callable(guidance) else guidance,
            cond=rows_of(cond) if cond else (),
            null_cond=None if null_cond is None else rows_of(null_cond),
            **options,
        ).state

    with students_called() as called:
        starts = range(0, max(len(noise), 1), batch_size)
        samples = [run(slice(start, start + batch_size)) for start in starts]
        built_in = called() if built_in_guidance(field) == 1 else built_in_guidance(field)
    values = [w for each in used for w in _values(each)]
    strongest = max(values, key=lambda w: abs(w - 1))
    # `sample` refuses to guide twice, so the samples contain one or the other.
    return ReflowPairs(noise, torch.cat(samples), built_in if strongest == 1 else strongest)


def _values(guidance: Scalar) -> list[float]:
    return guidance.flatten().tolist() if isinstance(guidance, Tensor) else [float(guidance)]
