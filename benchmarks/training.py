"""Whole losses: HFM's, and a MERU head's through the adapter. A shape is batch×classes×D."""

import math
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from benchmarks import baselines, rows
from benchmarks.cells import LAYOUTS, TEMPERATURE, Inputs, Op, Scalar, Work
from benchmarks.pairs import gemms, sides
from lorentzflow.compat import meru
from lorentzflow.hfm import losses

STEP = 0.1


def _flow_loss(make: Inputs) -> Work:
    """Gradients go to the state, the field's output, the next state and the prototypes."""
    batch, classes, dim = make.cell.shape
    x, prototypes = sides(make)
    f, x_next = make.noise(batch, dim + 1) / dim**0.5 / 4, make.points(batch, dim)
    inputs = [x, make.given(f), make.given(x_next), prototypes, make.labels(classes, batch)]

    def ours(*inputs: Tensor) -> Tensor:
        *tensors, curv, temperature = inputs
        return losses.flow_loss(*tensors, step=STEP, curv=curv, temperature=temperature).total

    plain = partial(baselines.flow_loss, step=STEP)
    return Work(ours, plain, [*inputs, make.curv, make.scalar(TEMPERATURE)], gemms(make))


def _alignment_loss(make: Inputs) -> Work:
    batch, classes, dim = make.cell.shape
    u, v = (make.given(F.normalize(make.noise(n, dim))) for n in (batch, classes))
    target = make.labels(classes, batch)

    def ours(u: Tensor, v: Tensor, image: Tensor, text: Tensor, curv: Scalar) -> Tensor:
        return losses.alignment_loss(
            u, v, target, image_scale=image, text_scale=text, curv=curv, temperature=TEMPERATURE
        ).total

    def plain(u: Tensor, v: Tensor, image: Tensor, text: Tensor, curv: Scalar) -> Tensor:
        x, y = baselines.expmap0(image * u, curv), baselines.expmap0(text * v, curv)
        # Inductor fails to compile the backward pass of y[target].
        entailment = baselines.entailment_loss(F.embedding(target, y), x, curv).mean()
        return baselines.info_nce(x, y, curv, TEMPERATURE, False, target) + 0.2 * entailment

    scales = make.parameter(1.0), make.parameter(0.5)
    return Work(ours, plain, [u, v, *scales, make.curv], gemms(make))


def _training_pair(make: Inputs) -> Work:
    x0, x1, t = rows.arguments("ppt", make)
    inputs = [x0, x1, (1 - STEP) * t.detach(), STEP, make.curv]
    return Work(losses.training_pair, baselines.training_pair, inputs)


def _our_meru_loss(image: Tensor, text: Tensor, logs: Tensor) -> Tensor:
    curv, logit_scale, image_scale, text_scale = logs.exp()
    image, text = meru.exp_map0(image * image_scale, curv), meru.exp_map0(text * text_scale, curv)
    outside = meru.oxy_angle(text, image, curv) - meru.half_aperture(text, curv)
    return meru.contrastive_loss(image, text, curv, logit_scale) + 0.2 * outside.relu().mean()


def _plain_meru_loss(image: Tensor, text: Tensor, logs: Tensor) -> Tensor:
    """One distance matrix serves both directions, which is half of what MERU itself computes."""
    curv, logit_scale, image_scale, text_scale = logs.exp()
    # On the unit hyperboloid, where distances are √κ times longer.
    x = baselines.expmap0(image * (image_scale * curv.sqrt()), 1.0)
    y = baselines.expmap0(text * (text_scale * curv.sqrt()), 1.0)
    contrastive = baselines.info_nce(x, y, 1.0, curv.sqrt() / logit_scale, True)
    return contrastive + 0.2 * baselines.entailment_loss(y, x, 1.0).mean()


def _meru_head(make: Inputs) -> Work:
    batch, _, dim = make.cell.shape
    image, text = map(make.given, make.noise(2, batch, dim))
    values = make.cell.curv, 1 / TEMPERATURE, dim**-0.5, dim**-0.5
    logs = make.given(image.new_tensor([math.log(value) for value in values]))
    return Work(_our_meru_loss, _plain_meru_loss, [image, text, logs], gemms(make, 4))


OPS = {
    "hfm.flow_loss": Op(_flow_loss, "pairs"),
    "hfm.alignment_loss": Op(_alignment_loss, "pairs"),
    "hfm.training_pair": Op(_training_pair, "rows", layouts=LAYOUTS),
    "MERU head's loss": Op(_meru_head, "fixed"),
}
