"""What class statistics give before any training: a whitening, and where prototypes start."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

# A direction in which no training row varies must not get an unbounded weight.
_LEAST_SHRINKAGE = 0.05
_MOST_ROWS_TRIED = 4096


def class_means(rows: Tensor, target: Tensor) -> Tensor:
    """``(C, D)``, for targets that use every class index."""
    counts = target.bincount()
    return rows.new_zeros(len(counts), rows.size(1)).index_add_(0, target, rows) / counts[:, None]


def fit_whitening(rows: Tensor, target: Tensor) -> Tensor | None:
    """The ``(rank, D)`` factor with which :func:`whiten` evens out the spread within classes.

    Its rank is at most the number of rows, so very wide features need no D×D matrix.
    """
    residuals = rows - class_means(rows, target)[target]
    largest = residuals.abs().max()
    if largest <= 1e-9 * (rows - rows.mean(0)).abs().max():  # as with one row a class
        return None
    residuals /= largest
    variances, axes = _principal_axes(residuals)
    # Ledoit and Wolf's share suits the covariance. Its inverse, on new rows, needs a larger one.
    shrinkage = max(ledoit_wolf_shrinkage(residuals, variances) ** 0.25, _LEAST_SHRINKAGE)
    relative = variances * (rows.size(1) / variances.sum())
    gains = (shrinkage / (shrinkage + (1 - shrinkage) * relative)).sqrt()
    return (axes * (1 - gains).clamp_min(0).sqrt()[:, None]).float().contiguous()


def whiten(rows: Tensor, factor: Tensor | None) -> Tensor:
    """Multiplies by the inverse square root of the shrunk covariance, up to a scale."""
    if factor is None:
        return rows
    factor = factor.to(rows)
    return rows.addmm(rows @ factor.T, factor, alpha=-1)


def ledoit_wolf_shrinkage(residuals: Tensor, variances: Tensor) -> float:
    """The identity's share in their estimate, given the eigenvalues of the sample covariance."""
    count, width = residuals.shape
    squares = float(variances.square().sum())
    noise = (float(residuals.square().sum(1).square().mean()) - squares) / count
    anisotropy = squares - float(variances.sum()) ** 2 / width
    return max(noise, 0) / anisotropy if anisotropy > max(noise, 0) else 1.0


def _principal_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    if len(residuals) < residuals.size(1):
        _, singular_values, axes = torch.linalg.svd(residuals, full_matrices=False)
        return singular_values.square() / len(residuals), axes
    variances, vectors = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    return variances.clamp_min(0), vectors.T


def cosine_accuracy(rows: Tensor, target: Tensor, directions: Tensor) -> float:
    """The share of rows that are nearest, by cosine, to their class's unit direction."""
    stride = math.ceil(len(rows) / _MOST_ROWS_TRIED)
    nearest = (rows[::stride] @ directions.T).argmax(-1)
    return float((nearest == target[::stride]).double().mean())


def worth_in_rows(rows: Tensor, target: Tensor, prototypes: Tensor) -> float:
    """How many of its class's rows a given prototype counts for, by its odds of being right.

    Prototypes that do no better than chance count for nothing.
    """
    accuracy = cosine_accuracy(rows, target, normalize(prototypes, dim=-1))
    return 1.5 * max(accuracy - 1 / len(prototypes), 0) / (1 - accuracy + 1 / len(rows))
