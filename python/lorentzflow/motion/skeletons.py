"""The two skeletons, and motions made of one clip's upper body and another's lower."""

from typing import NamedTuple

import torch
from torch import Tensor

from lorentzflow._checks import described, require_batch
from lorentzflow.motion.kinematics import Statistic, given_statistics


class Skeleton(NamedTuple):
    """Chains of joint indices, each starting at the joint that it hangs from."""

    legs: tuple[tuple[int, ...], ...]
    trunk: tuple[int, ...]
    arms: tuple[tuple[int, ...], ...]
    fps: float

    @property
    def chains(self) -> tuple[tuple[int, ...], ...]:
        return (*self.legs, self.trunk, *self.arms)

    @property
    def joints(self) -> int:
        return 1 + max(map(max, self.chains))

    @property
    def features(self) -> int:
        """4 for the root, 3 + 6 for each other joint, 3 for each velocity, 4 foot contacts."""
        return 12 * self.joints - 1


HUMANML3D = Skeleton(
    legs=((0, 1, 4, 7, 10), (0, 2, 5, 8, 11)),
    trunk=(0, 3, 6, 9, 12, 15),
    arms=((9, 13, 16, 18, 20), (9, 14, 17, 19, 21)),
    fps=20.0,
)
KIT = Skeleton(
    legs=((0, 11, 12, 13, 14, 15), (0, 16, 17, 18, 19, 20)),
    trunk=(0, 1, 2, 3, 4),
    arms=((3, 5, 6, 7), (3, 8, 9, 10)),
    fps=12.5,
)


def skeleton_of(features: int) -> Skeleton:
    """The skeleton whose frames have this many features."""
    for skeleton in (HUMANML3D, KIT):
        if skeleton.features == features:
            return skeleton
    raise ValueError(f"a frame must have 263 features (HumanML3D) or 251 (KIT), got {features}")


def compose(
    upper: Tensor,
    lower: Tensor,
    *,
    feather: float = 1.0,
    mean: Statistic = None,
    std: Statistic = None,
) -> Tensor:
    """Features with the arms and head of ``upper``, and the root, legs and contacts of ``lower``.

    The upper body rides on the lower's root: its heights and velocities shift with it.

    Args:
        upper: shape ``(..., frames, 263)`` or KIT's 251, as is ``lower``.
        feather: from 0 to 1, how gently one fades into the other. The three spine joints take
            ¼, ½ and ¾ of ``upper`` at 1, and 0, ½ and 1 at 0.
        mean: with ``std``, needed if the features are normalised; the result then is too.
    """
    require_batch("compose", "upper", upper)
    require_batch("compose", "lower", lower)
    if lower.shape != upper.shape:
        raise ValueError(
            f"compose: lower must have the shape of upper, {list(upper.shape)}, "
            f"got {described(lower)}"
        )
    if not 0 <= feather <= 1:
        raise ValueError(f"compose: feather must be from 0 to 1, got {feather}")
    skeleton = skeleton_of(upper.size(-1))
    statistics = given_statistics("compose", upper, mean, std)
    scale = statistics[1] if statistics else upper.new_ones(skeleton.features)
    if not isinstance(scale, Tensor) or scale.shape != upper.shape[-1:]:
        raise ValueError(f"compose: std must have one entry per feature, got {described(scale)}")

    share = _upper_shares(skeleton, feather)
    weights = [0.0] * 4
    for shares, width in ((share[1:], 3), (share[1:], 6), (share, 3)):
        weights += [value for value in shares for _ in range(width)]
    velocities = 4 + 9 * (skeleton.joints - 1)

    gap = (lower - upper) * scale
    shift = torch.zeros_like(gap)
    shift[..., 5 : 4 + 3 * (skeleton.joints - 1) : 3] = gap[..., 3:4]
    shift[..., velocities:-4] = gap[..., velocities : velocities + 3].tile(skeleton.joints)
    carried = upper + torch.where(shift == 0, 0.0, shift / scale)
    return lower.to(carried.dtype).lerp(carried, carried.new_tensor(weights + [0.0] * 4))


def _upper_shares(skeleton: Skeleton, feather: float) -> list[float]:
    share = [1.0] * skeleton.joints
    for leg in skeleton.legs:
        for joint in leg:
            share[joint] = 0.0
    ramp = 0.5 - feather / 4
    for place, joint in enumerate(skeleton.trunk[1:4]):
        share[joint] = 0.5 + (place - 1) * ramp
    return share
