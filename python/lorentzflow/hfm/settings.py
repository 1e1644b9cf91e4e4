"""The classifier's options, their defaults and their ranges."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

_CHOICES = {
    "geometry": ("hyperbolic", "euclidean"),
    "supervision": ("state", "velocity"),
    "alignment": (True, False),
    "flow": (True, False),
    "stopping": (True, False),
    "whiten": (True, False),
    "blend": (True, False),
    "pull": (True, False),
}
_LEAST_COUNT = {
    "steps": 1,
    "blocks": 1,
    "width": 2,
    "batch_size": 1,
    "alignment_updates": 1,
    "flow_updates": 1,
}
_POSITIVE = ("curv", "image_scale", "temperature", "learning_rate")
_NOT_NEGATIVE = ("stop_factor", "entailment_weight", "decoupling_weight", "jitter")
_OPTIONAL = ("jitter", "stop_factor", "alignment_updates", "flow_updates", "learning_rate")


@dataclass(frozen=True)
class Settings:
    """See :class:`~lorentzflow.hfm.HFMClassifier` for each option's meaning."""

    geometry: str = "hyperbolic"
    alignment: bool = True
    flow: bool = True
    stopping: bool = True
    supervision: str = "state"
    whiten: bool = True
    blend: bool = True
    pull: bool = True
    steps: int = 10
    stop_factor: float | str | None = None
    curv: float = 1.0
    image_scale: float = 1.0
    temperature: float = 0.05
    entailment_weight: float = 0.2
    decoupling_weight: float = 0.1
    jitter: float | None = None
    blocks: int = 2
    width: int = 128
    batch_size: int = 128
    alignment_updates: int | None = None
    flow_updates: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name in _OPTIONAL:
                continue
            if name == "stop_factor" and isinstance(value, str):
                if value == "paper":
                    continue
                raise ValueError(f"stop_factor must be a number, 'paper' or None, got {value!r}")
            finite = isinstance(value, Real) and math.isfinite(value)
            if name in _CHOICES and value not in _CHOICES[name]:
                wanted = " or ".join(map(repr, _CHOICES[name]))
            elif name in _LEAST_COUNT and not (
                isinstance(value, Integral) and int(value) >= _LEAST_COUNT[name]
            ):
                wanted = f"an integer of at least {_LEAST_COUNT[name]}"
            elif name in _POSITIVE and not (finite and value > 0):
                wanted = "positive and finite"
            elif name in _NOT_NEGATIVE and not (finite and value >= 0):
                wanted = "finite and at least 0"
            else:
                continue
            raise ValueError(f"{name} must be {wanted}, got {value!r}")
