"""Trains latent, direct, reflowed and hyperbolic motion models, and studies few-step samples."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from examples.motion import pipeline
from examples.motion.sizes import SIZES
from lorentzflow import motion
from lorentzflow._devices import pick_device


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.motion", description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a HumanML3D folder; by default, generated motions"
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--text-encoder", help="with --data: a T5 model's name or folder")
    parser.add_argument("--device", help="cpu or cuda; by default the GPU, if there is one")
    parser.add_argument("--seed", type=int, default=0, help="for training")
    parser.add_argument("--out", type=Path, default=Path("results/motion"))
    options = parser.parse_args()
    if options.text_encoder and not options.data:
        parser.error("--text-encoder needs --data: generated captions use no pretrained encoder")

    size = SIZES[options.size]
    size = replace(size, text_encoder=options.text_encoder or size.text_encoder)
    try:
        device = pick_device(options.device)
        options.out.mkdir(parents=True, exist_ok=True)
        if options.data:
            data = pipeline.folder_data(options.data, size, device)
        else:
            data = pipeline.generated_data(size)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        parser.exit(2, f"error: {error}\n")

    print(f"Models will be {data.label}: {len(data.train.lengths)} clips, on {device}.")
    torch.manual_seed(options.seed)
    results = pipeline.run(data, size, device, options.out)
    print(f"\n{motion.report_tables(results)}\n")
    print(f"Wrote {options.out / 'report.md'} and {options.out / 'samples.gif'}")


if __name__ == "__main__":
    main()
