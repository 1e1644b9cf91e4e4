"""MERU's functions on space components, written for speed as in ``baselines``."""

from torch import Tensor

from benchmarks import baselines
from benchmarks.baselines import EPS, cosh_sinh, norm, with_time
from benchmarks.cells import Scalar

_MAX_RADIUS = 11.09


def exp_map0(u: Tensor, curv: Scalar) -> Tensor:
    n = curv**0.5 * norm(u)
    return cosh_sinh(n.clamp_max(_MAX_RADIUS))[1] / n * u


def log_map0(x: Tensor, curv: Scalar) -> Tensor:
    sinh = curv**0.5 * norm(x)
    return (sinh + (1 + sinh * sinh).sqrt()).log() / sinh * x


def half_aperture(x: Tensor, curv: Scalar) -> Tensor:
    return (0.2 / (curv**0.5 * norm(x))).clamp_max(1 - EPS).asin().squeeze(-1)


def oxy_angle(x: Tensor, y: Tensor, curv: Scalar) -> Tensor:
    length = norm(x)
    x_time, y_time = (1 / curv + length.square()).sqrt(), (1 / curv + norm(y).square()).sqrt()
    cosh = curv * (x_time * y_time - (x * y).sum(-1, keepdim=True))
    return baselines.angle(length, x_time, y_time, cosh).squeeze(-1)


def pairwise_inner(x: Tensor, y: Tensor, curv: Scalar) -> Tensor:
    return baselines.pairwise_cosh(with_time(x, curv), with_time(y, curv), -1.0)


def pairwise_dist(x: Tensor, y: Tensor, curv: Scalar) -> Tensor:
    return baselines.pairwise_dist(with_time(x, curv), with_time(y, curv), curv)


def oxy_angle_eval(x: Tensor, y: Tensor, curv: Scalar) -> Tensor:
    parents, children = with_time(x, curv), with_time(y, curv)
    cosh = baselines.pairwise_cosh(children, parents, curv)
    return -baselines.angle(norm(x).mT, parents[..., :1].mT, children[..., :1], cosh)


def contrastive_loss(image: Tensor, text: Tensor, curv: Scalar, logit_scale: Scalar) -> Tensor:
    x, y = with_time(image, curv), with_time(text, curv)
    return baselines.info_nce(x, y, curv, 1 / logit_scale, True)
