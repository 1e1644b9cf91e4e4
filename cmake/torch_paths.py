"""Prints what CMake needs to know of the installed torch, as a CMake list."""

from pathlib import Path

import torch
from torch.utils.cpp_extension import include_paths

print(
    Path(torch.__file__).parent,
    torch.__version__,
    torch.version.cuda or "none",
    int(torch.compiled_with_cxx11_abi()),
    Path(torch.__file__).parents[1] / "nvidia",  # where pip puts the CUDA libraries that it needs
    *include_paths(),  # conda keeps the headers outside torch's folder
    sep=";",
    end="",
)
