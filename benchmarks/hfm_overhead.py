"""What the hyperbolic model costs over its Euclidean control (FMA*), at the paper's size.

python -m benchmarks.hfm_overhead
"""

import argparse
import json
from functools import partial

import torch

from benchmarks.harness import Run, measure
from benchmarks.jobs import BLOCKS, HfmJobs
from lorentzflow._devices import pick_device
from lorentzflow.hfm.settings import Settings

WIDTH, BATCH, CLASSES = 512, 32, 100


def jobs(geometry: str, device: torch.device) -> dict[str, Run]:
    torch.manual_seed(0)
    model = HfmJobs(Settings(geometry=geometry, blocks=BLOCKS, width=WIDTH), BATCH, CLASSES, device)
    return {
        "training step": partial(model.training_step, model.layout),
        "inference": partial(model.inference, model.layout),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument(
        "--seconds", type=float, default=10.0, help="for each of the two comparisons"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    options = parser.parse_args()
    device = pick_device(options.device)
    models = {geometry: jobs(geometry, device) for geometry in ("hyperbolic", "euclidean")}
    results = {
        job: measure({name: model[job] for name, model in models.items()}, device, options.seconds)
        for job in models["hyperbolic"]
    }
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{BLOCKS} blocks of width {WIDTH}, batch {BATCH}, {CLASSES} classes, on {device}\n")
    print("| work | hyperbolic (IQR) | Euclidean (IQR) | overhead |\n|---|---|---|---|")
    for job, times in results.items():
        cells = [f"{time['us'] / 1e3:.2f} ms ({time['spread']:.0%})" for time in times.values()]
        overhead = times["hyperbolic"]["us"] / times["euclidean"]["us"] - 1
        print(f"| {job} | {' | '.join(cells)} | {overhead:+.1%} |")


if __name__ == "__main__":
    main()
