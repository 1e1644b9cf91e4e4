"""Whether a row's length counts: it does not in an embedding, and does in a table."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lorentzflow.hfm.class_statistics import class_means, cosine_accuracy

Range = tuple[float, float]
ANY_LENGTH: Range = (0.0, math.inf)

# Normalising removes one dimension, which a narrow table cannot spare.
_EMBEDDING_WIDTH = 8
_EMBEDDING_EFFECTIVE_WIDTH = 3
_ACCURACY_MARGIN = 0.05
# Fewer rows than this may all be unusually short or long by chance.
_ROWS_TO_TELL_SCALE = 8
_TINY = torch.finfo(torch.float64).tiny


def l2_normalize(rows: Tensor) -> Tensor:
    """Float64 rows of length 1, at any scale. Zero rows stay zero."""
    return normalize(rows / rows.abs().amax(-1, keepdim=True).clamp_min(_TINY), dim=-1)


def length_range(features: Tensor, target: Tensor) -> Range | None:
    """None if rows can be L2-normalised; otherwise the lengths that later rows should have."""
    if _is_wide(features) and not _lengths_separate_classes(features, target):
        return None
    lengths = features.norm(dim=-1)
    return float(lengths.min()), float(lengths.max())


def stereographic(centred: Tensor, spread: float) -> Tensor:
    """``(N, D) -> (N, D+1)``: unit rows that keep the distance from the centre, as a latitude."""
    angle = 2 * (centred.norm(dim=-1, keepdim=True) / spread).atan()
    return torch.cat([angle.sin() * l2_normalize(centred), angle.cos()], dim=-1)


def stereographic_spread(features: Tensor, target: Tensor) -> float | None:
    """The rows' mean distance from their centre, if directions from it leave classes mixed up.

    They do when one class lies between two others, as is common in a narrow table.
    """
    centred = features - features.mean(0)
    spread = float(centred.norm(dim=-1).mean())
    lifted = _class_mean_accuracy(stereographic(centred, spread), target)
    return spread if lifted - _class_mean_accuracy(centred, target) > _ACCURACY_MARGIN else None


def check_scale(features: Tensor, trained: Range | None) -> None:
    """Where lengths count, rows in other units would all get the shortest or longest class."""
    if trained is None or len(features) < _ROWS_TO_TELL_SCALE:
        return
    shortest, longest = trained
    median = float(features.norm(dim=-1).median())
    if not shortest / 2 <= median <= 2 * longest:
        raise ValueError(
            f"features are at another scale than in fit: their median length is {median:.3g}, but "
            f"this model uses lengths, and was trained on {shortest:.3g} to {longest:.3g}"
        )


def _is_wide(features: Tensor) -> bool:
    """A table whose columns have different units is in effect as narrow as its largest few."""
    variances = (features / features.abs().max()).var(0)
    effective = float(variances.sum().square() / variances.square().sum())  # participation ratio
    return features.size(1) >= _EMBEDDING_WIDTH and effective >= _EMBEDDING_EFFECTIVE_WIDTH


def _lengths_separate_classes(features: Tensor, target: Tensor) -> bool:
    directions = l2_normalize(features)
    if (directions - directions[0]).abs().max() < 1e-12:  # they differ by rounding alone
        return True
    raw, normalized = (
        _class_mean_accuracy(rows - rows.mean(0), target) for rows in (features, directions)
    )
    return raw - normalized > _ACCURACY_MARGIN


def _class_mean_accuracy(rows: Tensor, target: Tensor) -> float:
    """On the training rows, compared by cosine, as the untrained model does."""
    return cosine_accuracy(rows, target, l2_normalize(class_means(rows, target)))
