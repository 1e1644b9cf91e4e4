"""What the extension was built with, and whether it can load beside this torch."""

import json
import shlex
import sys
from importlib import machinery, metadata
from pathlib import Path

import torch


def _source(package: Path) -> list[str]:
    """What to give pip, so that it installs ``package`` from where it came."""
    checkout = package.parents[1]
    if package.parent.name == "python" and (checkout / "setup.py").exists():
        return ["--editable", str(checkout)]
    for installed in metadata.distributions(name="lorentzflow", path=[str(package.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        if origin and not origin["url"].endswith(".whl"):
            return [origin["url"]]
    return ["<its source folder, sdist or git+ URL>"]


def _cannot_load(package: Path, reason: str) -> ImportError:
    install = [sys.executable, "-m", "pip", "install"]
    # With torch named, pip picks a setuptools that torch accepts.
    tools = ["torch", "setuptools>=77", "cmake", "ninja"]
    # pip's cache may hold the very wheel that is to be replaced.
    rebuild = ["--no-build-isolation", "--no-deps", "--no-cache-dir", "--force-reinstall"]
    commands = map(shlex.join, [install + tools, install + rebuild + _source(package)])
    return ImportError(f"{reason}. To rebuild it, run: {' && '.join(commands)}")


def read_build(path: Path) -> dict[str, str]:
    """Reads the build's record, or raises an ImportError that says how to rebuild."""
    package = path.parent
    if not path.exists():
        raise _cannot_load(package, "lorentzflow's extension is not built")
    build: dict[str, str] = json.loads(path.read_text(encoding="utf-8"))
    built, installed = build["torch"], str(torch.__version__)
    fits = built.split(".")[:2] == installed.split(".")[:2]
    if fits and build["cuda_archs"]:
        needed, present = build["nvcc"].split(".")[0], (torch.version.cuda or "").split(".")[0]
        fits = needed == present
        built += f" with CUDA {needed}"
        installed += f" with CUDA {present}" if present else " without CUDA"
    if not fits:
        raise _cannot_load(
            package, f"lorentzflow was built for torch {built}, but torch {installed} is installed"
        )
    if not (package / f"_C{machinery.EXTENSION_SUFFIXES[0]}").exists():
        raise _cannot_load(package, "lorentzflow's extension is not built for this Python")
    return build


BUILD = read_build(Path(__file__).with_name("build_info.json"))
