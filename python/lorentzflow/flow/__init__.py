"""Guided sampling of flow models, flat or hyperbolic, and the geometry of their paths."""

from lorentzflow.flow.guidance import Student, guided_step
from lorentzflow.flow.paths import PathStats, PathTracker, distance, path_stats
from lorentzflow.flow.reflow import ReflowPairs, reflow_pairs
from lorentzflow.flow.sampling import GraphedSampler, Sample, sample
from lorentzflow.flow.schedules import SCHEDULES, arc_length_timesteps, timesteps
from lorentzflow.flow.sensitivity import euler_bound, output_gain

__all__ = [
    "SCHEDULES",
    "GraphedSampler",
    "PathStats",
    "PathTracker",
    "ReflowPairs",
    "Sample",
    "Student",
    "arc_length_timesteps",
    "distance",
    "euler_bound",
    "guided_step",
    "output_gain",
    "path_stats",
    "reflow_pairs",
    "sample",
    "timesteps",
]
