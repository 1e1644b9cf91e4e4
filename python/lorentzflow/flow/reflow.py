"""Training pairs for reflow, which straightens a field by teaching it its own endpoints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorentzflow._checks import described, require_batch, require_cond, require_count
from lorentzflow.flow.guidance import Student, built_in_guidance, students_called
from lorentzflow.flow.sampling import Field, sample


class ReflowPairs(NamedTuple):
    """Each noise, the teacher's sample from it, and the guidance that the samples contain."""

    noise: Tensor
    samples: Tensor
    guidance: float

    def student(self, field: Field) -> Student:
        """Wraps the field that learns these pairs, so that it is never guided a second time."""
        return Student(field, self.guidance)


def reflow_pairs(
    field: Field,
    noise: Tensor,
    *,
    guidance: float = 1.0,
    cond: Sequence[Tensor] = (),
    batch_size: int = 256,
    **options: Any,
) -> ReflowPairs:
    """Runs :func:`sample`, with its ``options``, on ``batch_size`` rows of ``noise`` at a time.

    Each tensor in ``cond`` has one entry per row of ``noise``.
    """
    require_batch("reflow_pairs", "noise", noise)
    require_count("reflow_pairs", "batch_size", batch_size)
    require_cond("reflow_pairs", cond)
    for index, extra in enumerate(cond):
        if not isinstance(extra, Tensor) or extra.shape[:1] != noise.shape[:1]:
            raise ValueError(
                f"reflow_pairs: cond[{index}] must have one entry for each of the {len(noise)} "
                f"noises, got {described(extra)}"
            )
    batches = zip(*(tensor.split(batch_size) for tensor in (noise, *cond)), strict=True)
    with students_called() as called:
        samples = [
            sample(field, z0, guidance=guidance, cond=extra, **options).state
            for z0, *extra in batches
        ]
        built_in = called() if built_in_guidance(field) == 1 else built_in_guidance(field)
    # `sample` refuses to guide twice, so the samples contain one or the other.
    return ReflowPairs(noise, torch.cat(samples), built_in if guidance == 1 else float(guidance))
