"""Builds, tests, sanitises and benchmarks on a GPU, with the Python and torch that are there.

Every stage has a time limit and a log, and runs whether or not the ones before it passed. With no
GPU, the CUDA stages are skipped and the others run on the CPU, as a rehearsal.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
GRACE_SECONDS = 10
# Together these match every headline benchmark.
WARMED = ("^(exp|log)map", "^(dist|pairwise|info_nce)", "^(?!expmap|logmap|dist|pairwise|info_nce)")


@dataclass
class Stage:
    name: str
    seconds: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    skipped_because: str | None = None


def plan(out: Path, gpu: bool) -> list[list[Stage]]:
    """Groups of stages. A group's stages run side by side; anything timed runs alone."""
    build = {"LORENTZFLOW_BUILD_DIR": "build/gpu-check", "CMAKE_ARGS": "-DLF_TESTS=OFF"}
    if gpu:
        build["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    no_gpu = None if gpu else "no GPU"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )

    def sanitize(tool: str) -> Stage:
        # Only our kernels are watched, and each allocation is its own so that overruns show.
        command = [
            sanitizer or "",
            "--tool",
            tool,
            "--error-exitcode",
            "9",
            "--kernel-name",
            "kns=2lf3gpu",
        ]
        return Stage(
            tool,
            300,
            [*command, *PYTEST, "--backend=cuda", "-m", "small"],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"},
            no_gpu or (None if sanitizer else "no compute-sanitizer"),
        )

    tests = (
        [*PYTEST, "--backend=cuda", "-n", "8"] if gpu else [*PYTEST, "--backend=cpu", "-m", "small"]
    )
    headline = [PYTHON, "-m", "benchmarks", "--headline"]
    scale = [PYTHON, "-m", "benchmarks.scale"]
    # Untimed runs, side by side, fill Inductor's cache for the timed ones.
    untimed = [[*headline, "--seconds=0.01", f"--only={only}"] for only in WARMED]
    untimed += [[*scale, "--rows", "4096", "16384", f"--dims={dim}"] for dim in (64, 512)]
    few_threads = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    timing = ["--seconds=0.3", f"--budget={120 if gpu else 20}", f"--out={out}"]
    return [
        [Stage("build", 900, [PYTHON, "setup.py", "build_ext", "--inplace"], build)],
        [
            Stage("info", 60, [PYTHON, "-m", "lorentzflow", "info"]),
            Stage("tests", 300, tests, few_threads),
            sanitize("memcheck"),
            sanitize("racecheck"),
            *(Stage("compile", 300, command, few_threads, no_gpu) for command in untimed),
        ],
        [Stage("scale", 200, [*scale, f"--out={out}", *([] if gpu else ["--rows=1024"])])],
        [Stage("benchmarks", 200, [*headline, *timing])],
    ]


def stop(process: subprocess.Popen[str]) -> str:
    """Returns the output. An interrupt comes first, at which pytest prints its tracebacks."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=GRACE_SECONDS)[0]
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def run(stage: Stage) -> tuple[str, float, str]:
    """Returns the outcome, the seconds taken and the output."""
    if stage.skipped_because:
        return f"skipped: {stage.skipped_because}", 0, ""
    paths = {
        "PYTHONPATH": str(ROOT / "python"),
        "PATH": f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
    }
    start = time.monotonic()
    with subprocess.Popen(
        stage.command,
        cwd=ROOT,
        env={**os.environ, **paths, **stage.environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=stage.seconds)[0]
            outcome = (
                "passed" if process.returncode == 0 else f"FAILED with status {process.returncode}"
            )
        except subprocess.TimeoutExpired:
            output, outcome = stop(process), "FAILED: out of time"
    return outcome, time.monotonic() - start, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--stages", nargs="+", help="run only these, such as: build tests")
    options = parser.parse_args()
    out: Path = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "stages.log").unlink(missing_ok=True)

    gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal"
    summary = [
        f"{device}, torch {torch.__version__}",
        "",
        "| stage | outcome | seconds |",
        "|---|---|--:|",
    ]
    print(*summary, sep="\n", flush=True)
    for group in plan(out, gpu):
        stages = [stage for stage in group if not options.stages or stage.name in options.stages]
        with ThreadPoolExecutor() as pool:
            for stage, (outcome, seconds, output) in zip(
                stages, pool.map(run, stages), strict=True
            ):
                summary.append(f"| {stage.name} | {outcome} | {seconds:.0f} |")
                print(summary[-1], flush=True)
                if "FAILED" in outcome:
                    print(output[-1500:], flush=True)
                with (out / "stages.log").open("a", encoding="utf-8") as log:
                    log.write(f"==== {stage.name}\n{output}\n")
                (out / "summary.md").write_text("\n".join(summary) + "\n", encoding="utf-8")
    return int(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    sys.exit(main())
