"""FID and R-precision, in the embedding space of an evaluator."""

from typing import Protocol

import torch
from torch import Tensor

from lorentzflow._checks import described, require_count


class Evaluator(Protocol):
    """Embeds motions and captions in one space, where a matching pair is close."""

    def embed_motion(self, features: Tensor, lengths: Tensor) -> Tensor:
        """``(B, E)``, from features ``(B, frames, F)`` that are normalised as the models' are."""

    def embed_text(self, indices: Tensor) -> Tensor:
        """``(B, E)``: the captions of these clips of the :class:`ClipSet`."""


def fid(a: Tensor, b: Tensor) -> float:
    """The Fréchet distance between Gaussians fitted to embeddings ``(N, E)`` and ``(M, E)``."""
    if a.dim() != 2 or b.dim() != 2 or a.size(1) != b.size(1) or min(len(a), len(b)) < 2:
        raise ValueError(
            "fid: a and b must have shapes (N, E) and (M, E) with N, M >= 2, "
            f"got {described(a)} and {described(b)}"
        )
    a, b = a.double(), b.double()
    # With covariances AᵀA and BᵀB, the trace of the root of their product is ‖ABᵀ‖'s nuclear norm.
    # That stays accurate when they are singular, as they are with fewer clips than dimensions.
    left, right = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5).R for x in (a, b))
    spread = left.square().sum() + right.square().sum()
    overlap = torch.linalg.svdvals(left @ right.T).sum()
    return float(((a.mean(0) - b.mean(0)).square().sum() + spread - 2 * overlap).clamp(min=0))


def r_precision(motions: Tensor, texts: Tensor, *, top: int = 3, pool: int = 32) -> float:
    """The share of motions whose own caption is among the ``top`` nearest in its pool.

    Both are ``(N, E)``. Pools are runs of ``pool`` rows, and a shorter last run is left out.
    Captions at exactly the same distance share the places that are left, as they would on average
    if ties were broken at random.
    """
    require_count("r_precision", "top", top)
    require_count("r_precision", "pool", pool)
    if motions.dim() != 2 or motions.shape != texts.shape or len(motions) < pool:
        raise ValueError(
            f"r_precision: motions and texts must have one shape (N, E) with N >= pool = {pool}, "
            f"got {described(motions)} and {described(texts)}"
        )
    used = len(motions) // pool * pool
    rows, columns = (x[:used].detach().double().unflatten(0, (-1, pool)) for x in (motions, texts))
    distances = torch.cdist(rows, columns, compute_mode="donot_use_mm_for_euclid_dist")
    own = distances.diagonal(dim1=1, dim2=2)[..., None]
    places = top - (distances < own).sum(-1, True, dtype=torch.float64)
    share = (places / (distances == own).sum(-1, True)).clamp(0, 1)
    return float(torch.where(own.isfinite(), share, 0.0).mean())
