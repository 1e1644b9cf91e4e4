"""Builds the extension with CMake, against the torch of the Python that runs this."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = (2, 11)


def torch_requirement() -> str:
    """An sdist takes any supported torch. A binary takes one minor version, as torch's C++ does."""
    supported = "torch>={}.{}".format(*OLDEST_TORCH)
    if "sdist" in sys.argv:
        return supported
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        sys.exit(f"error: lorentzflow builds against {supported}, which is not installed")
    major, minor = map(int, version.split(".")[:2])
    if (major, minor) < OLDEST_TORCH:
        sys.exit(f"error: lorentzflow needs {supported}, but torch {version} is installed")
    return f"torch=={major}.{minor}.*"


def find_tool(name: str) -> str:
    """Prefers the copy that pip installed, which is not on PATH until its environment is active."""
    for package in metadata.distributions(name=name):
        for file in package.files or ():
            if file.match(f"bin/{name}"):
                return os.path.abspath(file.locate())
    if found := shutil.which(name):
        return found
    raise CompileError(f"lorentzflow needs {name} to build: pip install cmake ninja")


def run_cmake(*arguments: str | Path) -> None:
    if subprocess.run([find_tool("cmake"), *arguments], check=False).returncode != 0:
        raise CompileError("lorentzflow did not build; the cause is above")


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        extension = Path(self.get_ext_fullpath("lorentzflow._C")).resolve()
        kept = os.environ.get("LORENTZFLOW_BUILD_DIR")
        build = kept or str(self.build_temp)
        # Left by a build for another torch, it could pass for up to date or outlive a failure.
        extension.unlink(missing_ok=True)
        run_cmake(
            *("-S", ROOT, "-B", build, "-G", "Ninja"),
            # pip reuses its folder in a checkout, where CMake remembers an earlier compiler.
            *([] if kept else ["--fresh"]),
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DLF_PACKAGE_DIR={extension.parent}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        )
        jobs = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
        run_cmake("--build", build, "--parallel", jobs)


if sys.platform != "linux":
    sys.exit("error: lorentzflow builds on Linux only")

setup(
    ext_modules=[Extension("lorentzflow._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[torch_requirement()],
)
