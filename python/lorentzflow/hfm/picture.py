"""Draws trajectories in the Poincaré disk.

A plane cannot hold the angles between many classes, so the picture keeps what it can. A state's
distance from the origin is exact. Its bearing is the mean of the prototypes' bearings, weighted by
its nearness to each, and the prototypes are spread evenly with similar classes side by side.
"""

import io
import math
import os
from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from torch import Tensor
from torch.nn.functional import normalize

import lorentzflow as lf
from lorentzflow.hfm import inputs
from lorentzflow.hfm.classifier import HFMClassifier
from lorentzflow.hfm.files import write_atomically

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PATHS = 300
_MOST_NAMES = 20
_SHARPNESS = 1.5


def check_drawable(classifier: HFMClassifier, path: str | os.PathLike[str]) -> None:
    if classifier.geometry != "hyperbolic":
        raise ValueError(f"the Poincaré disk needs geometry 'hyperbolic': {classifier.geometry!r}")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: a picture's name must end in {', '.join(_SUFFIXES)}")


def disk_positions(points: Tensor, prototypes: Tensor, bearings: Tensor, curv: float) -> Tensor:
    """``(..., N, D+1) -> (..., N, 2)``, in the unit disk."""
    distances = lf.pairwise_dist(points, prototypes, curv)
    spread = distances.std(-1, keepdim=True).clamp_min(torch.finfo(distances.dtype).eps)
    mean = (-_SHARPNESS * distances / spread).softmax(-1) @ bearings
    radius = math.sqrt(curv) * lf.to_poincare(points, curv).norm(dim=-1, keepdim=True)
    positions: Tensor = radius * normalize(mean, dim=-1)
    return positions


def class_bearings(prototypes: Tensor, curv: float) -> Tensor:
    """``(C, 2)``: unit vectors, in the order of a tour that goes to the nearest unvisited class."""
    distances, tour = lf.pairwise_dist(prototypes, prototypes, curv), [0]
    while len(tour) < len(prototypes):
        distances[:, tour[-1]] = math.inf
        tour.append(int(distances[tour[-1]].argmin()))
    # Two opposite bearings would put every state on one line.
    angles = torch.tensor(tour).argsort() * (2 * math.pi / max(len(tour), 3))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).to(prototypes.dtype)


def save_picture(
    classifier: HFMClassifier, features: Any, labels: Any, path: str | os.PathLike[str]
) -> None:
    """Draws up to 300 rows, coloured by ``labels`` or, if that is ``None``, by prediction."""
    check_drawable(classifier, path)
    inputs.check_columns(features, getattr(classifier, "feature_names_in_", None))
    rows = inputs.as_matrix(features, "features")
    shown = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_PATHS]
    if labels is None:
        index = classifier.transport(rows[shown]).scores.argmin(axis=1)
    else:
        labels = inputs.as_labels(labels, len(rows))
        index = inputs.known_indices(labels, classifier.classes_)[shown.numpy()]
    prototypes, curv = classifier.prototypes_, classifier.curv_
    bearings = class_bearings(prototypes, curv)
    paths = disk_positions(classifier.trajectories(rows[shown]), prototypes, bearings, curv)
    stars = bearings * math.sqrt(curv) * lf.to_poincare(prototypes, curv).norm(dim=-1)[:, None]

    palette = colormaps["tab10" if len(prototypes) <= 10 else "tab20"]
    class_colours = [palette(i % palette.N) for i in range(len(prototypes))]
    colours = [class_colours[i] if i >= 0 else (0.0, 0.0, 0.0, 1.0) for i in index]
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), 1, facecolor="0.98", edgecolor="0.3"))
    lines = list(paths.transpose(0, 1).numpy())
    axes.add_collection(LineCollection(lines, colors=colours, linewidths=0.8, alpha=0.55))
    axes.scatter(paths[0, :, 0], paths[0, :, 1], s=9, c=colours, linewidths=0)
    axes.scatter(
        stars[:, 0], stars[:, 1], s=170, c=class_colours, marker="*", edgecolors="k", zorder=3
    )
    if len(prototypes) <= _MOST_NAMES:
        for name, (x, y) in zip(classifier.classes_, (0.8 * bearings).tolist(), strict=True):
            axes.text(x, y, str(inputs.decoded(name)), ha="center", va="center", parse_math=False)
    key = [
        Line2D([], [], color="0.4", marker="o", markersize=3, label="a feature and its path"),
        Line2D([], [], color="0.4", marker="*", markersize=11, linestyle="", label="a prototype"),
    ]
    axes.legend(handles=key, loc="lower right", frameon=False, fontsize="small")
    axes.set(xlim=(-1.02, 1.02), ylim=(-1.02, 1.02), aspect="equal")
    axes.set_axis_off()
    axes.set_title(
        f"{len(shown)} trajectories in the Poincaré disk, κ = {curv:.2f}, coloured by "
        f"{'prediction' if labels is None else 'label'}\n"
        "Radii are exact; a bearing shows which prototypes are near"
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format=Path(path).suffix[1:].lower(), dpi=130)
    write_atomically(path, buffer.getvalue())
