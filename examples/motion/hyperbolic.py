"""A latent model on the hyperboloid: each frame of the autoencoder's code becomes a point."""

import torch
from torch import Tensor

import lorentzflow as lf
from examples.motion.models import STRIDE, Autoencoder, Field

RADIUS = 2.0  # √κ times the RMS norm of a code, or of its noise
_SHORTEST_LEAD = 0.02


class HyperbolicField(Field):
    """A tangent velocity of points ``(B, frames, channels + 1)``. As κ falls it is the flat one."""

    def __init__(self, channels: int, text_width: int, width: int, depth: int) -> None:
        super().__init__(channels, STRIDE, 1, text_width, width, depth)
        self.curv = RADIUS**2 / channels

    def forward(
        self,
        z: Tensor,
        t: Tensor,
        tokens: Tensor,
        mask: Tensor,
        lengths: Tensor,
        dropped: Tensor | None = None,
    ) -> Tensor:
        """The flat field says where the code will end, and the point heads there on a geodesic."""
        code = lf.logmap0(z, self.curv)
        lead = (1 - t).clamp(min=_SHORTEST_LEAD)[:, None, None]
        end = torch.addcmul(code, lead, super().forward(code, t, tokens, mask, lengths, dropped))
        return lf.logmap(z, lf.expmap0(end, self.curv), self.curv) / lead

    def decode(self, autoencoder: Autoencoder, z: Tensor) -> Tensor:
        return autoencoder.decode(lf.logmap0(z, self.curv))


class GeodesicMatching:
    """Riemannian flow matching, from a wrapped normal at the origin to the codes."""

    def __init__(self, field: HyperbolicField) -> None:
        # Imported here, so that the other models train without flow_matching.
        from lorentzflow.compat.flow_matching import GeodesicProbPath, Lorentz  # isort: skip
        from flow_matching.path.scheduler import CondOTScheduler

        self._field, self._path = field, GeodesicProbPath(CondOTScheduler(), Lorentz(field.curv))

    def errors(self, codes: Tensor, cond: list[Tensor], dropped: Tensor) -> Tensor:
        """``(B, frames)``: the squared error of the velocity, per channel, at random times."""
        curv = self._field.curv
        noise, data = (lf.expmap0(x, curv) for x in (torch.randn_like(codes), codes))
        t = torch.rand(len(codes), device=codes.device)
        target = self._path.sample(noise, data, t)
        error = self._field(target.x_t, t, *cond, dropped) - target.dx_t
        return lf.tangent_inner(target.x_t, error, error, curv) / codes.size(-1)
