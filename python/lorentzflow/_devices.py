"""The device that a classifier or a command runs on."""

import re

import torch

from lorentzflow._native import build_info


def pick_device(device: str | torch.device | None) -> torch.device:
    """``device``, checked; or the GPU if there is one that this build has kernels for."""
    usable = torch.cuda.is_available() and bool(build_info()["cuda_archs"])
    if device is None:
        return torch.device("cuda" if usable else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    chosen, gpus = torch.device(device), torch.cuda.device_count()
    if chosen.type == "cuda" and (chosen.index or 0) >= gpus:
        raise ValueError(f"device is {str(device)!r}, but PyTorch finds {gpus} GPUs")
    return chosen
