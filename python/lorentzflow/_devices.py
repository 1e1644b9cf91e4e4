"""The device that a classifier or a command runs on."""

import re

import torch

from lorentzflow._native import build_info


def _has_code_for(gpu: int) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on any later GPU."""
    major, minor = torch.cuda.get_device_capability(gpu)
    for arch in build_info()["cuda_archs"]:
        kind, number, suffix = re.findall(r"(sm|compute)_(\d+)([af]?)", arch)[0]
        built = divmod(int(number), 10)
        if suffix == "a":
            fits = built == (major, minor)
        else:
            fits = built <= (major, minor) and (
                built[0] == major or (kind, suffix) == ("compute", "")
            )
        if fits:
            return True
    return False


def pick_device(device: str | torch.device | None) -> torch.device:
    """``device``, checked; or the current GPU if this build has kernels for it."""
    if device is None:
        usable = torch.cuda.is_available() and _has_code_for(torch.cuda.current_device())
        return torch.device("cuda" if usable else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    chosen, gpus = torch.device(device), torch.cuda.device_count()
    if chosen.type == "cpu":
        return chosen
    if (chosen.index or 0) >= gpus:
        raise ValueError(f"device is {str(device)!r}, but PyTorch finds {gpus} GPUs")
    gpu = torch.cuda.current_device() if chosen.index is None else chosen.index
    if not _has_code_for(gpu):
        built = " ".join(build_info()["cuda_archs"]) or "the CPU only"
        capability = "{}.{}".format(*torch.cuda.get_device_capability(gpu))
        raise ValueError(
            f"device is {str(device)!r}, but lorentzflow was built for {built}. Build it again "
            f"with nvcc and TORCH_CUDA_ARCH_LIST={capability}"
        )
    return chosen
