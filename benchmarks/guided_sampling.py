"""Guided sampling of a small transformer: null_cond, two calls, and a hand-written doubled batch.

python -m benchmarks.guided_sampling
"""

import argparse
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness import Run, hardware, keep_pages, measure
from lorentzflow import flow
from lorentzflow._devices import pick_device

WIDTH, DEPTH, STEPS, GUIDANCE = 256, 4, 10, 2.5
SIZES = ((1, 1), (8, 1), (1, 49), (8, 49))  # samples, and latent frames of each


class Transformer(nn.Module):
    """The time and the caption are a token each, before the frames."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.time, self.layers = nn.Linear(1, WIDTH), nn.TransformerEncoder(layer, DEPTH)

    def forward(self, z: Tensor, t: Tensor, text: Tensor) -> Tensor:
        tokens: Tensor = self.layers(torch.cat([self.time(t[:, None, None]), text, z], 1))
        return tokens[:, 2:]


@torch.no_grad()
def by_hand(model: Transformer, z: Tensor, text: Tensor, null: Tensor) -> Tensor:
    both = torch.cat([null, text])
    for index in range(STEPS):
        t = torch.full((len(both),), index / STEPS, device=z.device)
        v_uncond, v_cond = model(torch.cat([z, z]), t, both).chunk(2)
        z = z.add(v_uncond.lerp(v_cond, GUIDANCE), alpha=1 / STEPS)
    return z


def contenders(model: Transformer, z: Tensor) -> dict[str, Run]:
    text, null = torch.randn(2, len(z), 1, WIDTH, device=z.device)
    sample = partial(flow.sample, model, z, steps=STEPS, guidance=GUIDANCE, cond=(text,))
    hand = partial(by_hand, model, z, text, null)
    torch.testing.assert_close(sample(null_cond=(null,)).state, hand(), rtol=1e-3, atol=1e-3)
    return {
        "`null_cond`": partial(sample, null_cond=(null,)),
        "`uncond`": partial(sample, uncond=lambda z, t, _: model(z, t, null)),
        "by hand": hand,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--seconds", type=float, default=10.0, help="for each size")
    options = parser.parse_args()
    device = pick_device(options.device)
    keep_pages()
    torch.manual_seed(0)
    model = Transformer().to(device).eval()
    print(f"{STEPS} Euler steps, {DEPTH} layers of width {WIDTH}, on {hardware(device)}\n")
    for size in SIZES:
        z = torch.randn(*size, WIDTH, device=device)
        times = measure(contenders(model, z), device, options.seconds)
        if size == SIZES[0]:
            print(f"| samples × frames | {' | '.join(times)} |\n|---|--:|--:|--:|")
        cells = [f"{time['us'] / 1e3:.1f} ms ({time['spread']:.0%})" for time in times.values()]
        print(f"| {size[0]} × {size[1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
