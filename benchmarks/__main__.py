"""Times the fixed cases and a fresh sweep, prints the tables, and saves them with charts."""

import argparse
import importlib.util
import json
import os
import random
import re
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import lorentzflow as lf
from benchmarks import fixed, memory, report, sweep
from benchmarks.cells import Cell
from benchmarks.comparisons import comparison
from benchmarks.harness import hardware, keep_pages, measure
from benchmarks.report import Record
from lorentzflow import _C

FIXED_SECONDS, SWEEP_SECONDS = 0.7, 0.3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--isa", choices=_C.cpu_levels(), help="holds every contender to this SIMD level")
    add("--part", choices=("fixed", "sweep"), help="by default, both")
    add("--only", default="", help="a regular expression for 'work size'")
    add("--headline", action="store_true", help="only the main fixed cases")
    add("--cells", type=int, default=sweep.CELLS, help="how many cells the sweep draws")
    add("--seed", type=int, default=random.randrange(10**6), help="repeats a sweep")
    add("--no-inductor", dest="inductor", action="store_false", help="quick: compiles nothing")
    add("--seconds", type=float, help=f"per case: {FIXED_SECONDS}, or {SWEEP_SECONDS} in the sweep")
    add("--budget", type=float, default=float("inf"), help="start no case after this many seconds")
    add("--out", type=Path, help="a folder for benchmarks.md, benchmarks.json and the charts")
    add("--load", type=Path, nargs="+", help="measure nothing: report these benchmarks.json files")
    return parser.parse_args()


def wanted(options: argparse.Namespace, cell: Cell) -> bool:
    return re.search(options.only, f"{cell.name} {cell.size}") is not None


def cells(options: argparse.Namespace) -> Iterator[tuple[Cell, dict[str, Any]]]:
    """Each cell, and what its result records beside the times."""
    device = torch.device(options.device)
    if options.part != "sweep":
        for section, cases in fixed.sections(device).items():
            for case in cases:
                judged = case.target if device.type == "cpu" and options.inductor else None
                if case.headline or not options.headline:
                    yield case.cell, {"section": section, "target": judged and asdict(judged)}
    if options.part != "fixed" and not options.headline:
        print(f"The sweep's seed is {options.seed}", file=sys.stderr)
        for cell, choice in sweep.plan(options.seed, options.cells, options.inductor):
            yield cell, {"section": report.SWEEP, "axes": choice}


def run(options: argparse.Namespace) -> Record:
    device, start = torch.device(options.device), time.monotonic()
    keep_pages()
    record: Record = {
        "hardware": hardware(device),
        "torch": torch.__version__,
        "build": lf.build_info(),
        "inductor": options.inductor,
        "results": [],
        "failures": [],
    }
    for cell, notes in cells(options):
        if not wanted(options, cell):
            continue
        if time.monotonic() - start > options.budget:
            print(f"Out of time before {cell.name} {cell.size}", file=sys.stderr)
            return record
        swept = notes["section"] == report.SWEEP
        if swept:
            record |= {"seed": options.seed, "axes": sweep.AXES}
        torch.compiler.reset()
        torch.manual_seed(0)
        seconds = options.seconds or (SWEEP_SECONDS if swept else FIXED_SECONDS)
        try:
            times = measure(comparison(cell, device, options.inductor), device, seconds, prune=True)
        except Exception as error:  # one cell must not cost the whole run
            traceback.print_exc()
            record["failures"].append(f"{cell.name}, {cell.size}: {error!r:.200}")
            continue
        result = {"name": cell.name, "size": cell.size, **asdict(cell), **notes, "times": times}
        record["results"].append(result)
        print(report.table_row(result), file=sys.stderr, flush=True)
        save(record, options.out)
    case = fixed.MEMORY_CASE
    on_cpu = device.type == "cpu" and options.part != "sweep"
    if on_cpu and not options.headline and wanted(options, case):
        record["memory"] = {
            "name": f"memory of {case.name}, {case.size}",
            "mb": memory.in_fresh_process(case.op, *case.shape[1:]),
            "target_mb": fixed.MEMORY_MB,
        }
    return record


def load(paths: list[Path]) -> Record:
    """A later file's result replaces an earlier one's for the same cell."""
    records = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    for key in ("hardware", "torch", "inductor"):
        if len(found := {record[key] for record in records}) > 1:
            sys.exit(f"--load: the files must agree on {key}, got {sorted(found)}")
    results = {
        (result["section"], result["name"], result["size"]): result
        for record in records
        for result in record["results"]
    }
    merged = {key: value for record in records for key, value in record.items()}
    failures = [failure for record in records for failure in record["failures"]]
    return merged | {"results": list(results.values()), "failures": failures}


def save(record: Record, folder: Path | None) -> None:
    """Called after each cell, so that a run which is cut short keeps what it has."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "benchmarks.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
        (folder / "benchmarks.md").write_text(report.markdown(record), encoding="utf-8")


def hold_to(isa: str) -> None:
    """PyTorch and MKL read their level at start-up, so the process may have to start again."""
    wanted = {
        "ATEN_CPU_CAPABILITY": "default" if isa == "baseline" else isa,
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2" if isa == "baseline" else isa.upper(),
        "ONEDNN_MAX_CPU_ISA": {"baseline": "SSE41", "avx2": "AVX2"}.get(isa, "ALL"),
        # Inductor's cache ignores the level, and code cached at another one crashes.
        "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parents[1] / "build" / f"inductor-{isa}"),
    }
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
    _C.set_cpu_backend(_C.cpu_levels()[isa])


def main() -> int:
    options = parse()
    if options.isa:
        hold_to(options.isa)
    # Noise from inside Inductor.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    record = load(options.load) if options.load else run(options)
    print(report.markdown(record))
    save(record, options.out)
    if options.out and importlib.util.find_spec("matplotlib"):
        from benchmarks import charts

        charts.draw(record, options.out)
    elif options.out:
        print("No charts: they need matplotlib", file=sys.stderr)
    return 1 if record["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
