"""What a study is given: models, clips and settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorentzflow._checks import described, require_count
from lorentzflow._extras import needs_extra
from lorentzflow.flow._velocity import Field
from lorentzflow.flow.guidance import built_in_guidance
from lorentzflow.motion.kinematics import Statistic


@dataclass(frozen=True)
class FlowModel:
    """A latent model, which has a ``decoder``, or a direct one, which integrates the features."""

    field: Field
    """``field(z, t, *cond)``, as for :func:`lorentzflow.flow.sample`; put it in eval mode."""
    shape: Sequence[int]
    """Of one clip's state, frames first: ``(49, 256)`` for the paper's latent model."""
    uncond: Field | None = None
    guidance: float = 1.0
    decoder: Callable[[Tensor], Tensor] | None = None
    """From states ``(B, *shape)`` to normalised features ``(B, frames, F)``."""
    stride: int = 1
    """Feature frames to one frame of the state."""
    null_cond: Sequence[Any] | None = None
    """In place of ``uncond``: a null row for each entry of ``cond``, or ``...`` to keep it."""
    curv: float | None = None
    """Makes each frame of a latent a point of the hyperboloid, with its time among the channels.
    The noise is then ``expmap0`` of a standard normal, and Z is measured along the hyperboloid."""

    def __post_init__(self) -> None:
        require_count("FlowModel", "stride", self.stride)
        if len(self.shape) < 2:
            raise ValueError(f"FlowModel: shape must be (frames, channels), got {self.shape}")
        if self.curv is not None and self.decoder is None:
            raise ValueError("FlowModel: curv needs a decoder, since features are not points")

    @property
    def spaces(self) -> tuple[str, ...]:
        """The integration space comes first."""
        return ("X", "Q") if self.decoder is None else ("Z", "X", "Q")

    @property
    def can_be_guided(self) -> bool:
        has_null = self.uncond is not None or self.null_cond is not None
        return has_null and built_in_guidance(self.field) == 1


@dataclass(frozen=True)
class ClipSet:
    """The N test clips. A study runs on the device of ``lengths``."""

    lengths: Tensor
    """``(N,)``: valid frames."""
    cond: Sequence[Tensor] = ()
    """The fields' extra arguments, each ``(N, ...)``."""
    joints_num: int = 22
    mean: Statistic = None
    std: Statistic = None
    features: Tensor | None = None
    """``(N, frames, F)``: the normalised true motions, which FID needs."""

    def __post_init__(self) -> None:
        lengths = self.lengths
        if not isinstance(lengths, Tensor) or lengths.dim() != 1 or lengths.is_floating_point():
            raise TypeError(f"ClipSet: lengths must be (N,) integers, got {described(lengths)}")
        if isinstance(self.cond, Tensor):
            raise TypeError("ClipSet: cond must be a tuple of the extra arguments: cond=(c,)")
        named = {f"cond[{k}]": tensor for k, tensor in enumerate(self.cond)}
        if self.features is not None:
            named["features"] = self.features
        for name, tensor in named.items():
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != lengths.shape:
                raise ValueError(
                    f"ClipSet: {name} must have one entry for each of the {len(lengths)} clips, "
                    f"got {described(tensor)}"
                )


@dataclass(frozen=True)
class StudySettings:
    """The defaults are the paper's."""

    clips: int = 512
    replications: int = 5
    batch_size: int = 32
    reference_steps: int = 50
    budgets: Sequence[int] = (1, 2, 4, 8, 16)
    guidances: Sequence[float] = (1.0, 1.5, 2.5)
    """Compared for each model that can be guided."""
    compare_schedules: bool = True
    probes: int = 4
    eps: float = 0.01
    exact_gain: bool = False

    def __post_init__(self) -> None:
        least = {"clips": 4, "replications": 1, "batch_size": 1, "reference_steps": 4, "probes": 1}
        for name, value in least.items():
            require_count("StudySettings", name, getattr(self, name), value)
        if not self.budgets or not all(0 < n < self.reference_steps for n in self.budgets):
            raise ValueError(
                f"StudySettings: budgets must be step counts below reference_steps = "
                f"{self.reference_steps}, got {self.budgets}"
            )

    def chosen_clips(self, count: int) -> Tensor:
        """At most ``clips`` of ``count``, the same for every model and replication."""
        with needs_extra("motion", "the study"):
            import numpy as np

        order = np.random.default_rng(0).permutation(count)
        return torch.tensor(sorted(order[: self.clips].tolist()))

    @staticmethod
    def generator(start: int, replication: int) -> torch.Generator:
        """For the batch from clip ``start`` on. It is on the CPU, so all devices see one noise."""
        return torch.Generator().manual_seed(start + 100_000 * replication)
