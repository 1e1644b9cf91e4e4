"""From captioned clips to trained models, the study's report and an animation."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from examples.motion import generated, humanml3d, text
from examples.motion.animation import animate
from examples.motion.corpus import Clip, Corpus, Statistics
from examples.motion.models import STRIDE, Matcher
from examples.motion.sizes import Size
from examples.motion.training import Trainer
from lorentzflow import flow, motion

GUIDANCE = 2.5
MAX_FRAMES = 196
PROMPTS = ("a person waves both hands", "a person walks forward", "a person jumps up")


class Data(NamedTuple):
    label: str
    train: Corpus
    test: Corpus
    encoder: text.Encoder


def generated_data(size: Size) -> Data:
    train = generated.generate(size.generated_clips, size.generated_frames, seed=0)
    test = generated.generate(size.study.clips, size.generated_frames, seed=1)
    label = "trained on generated motions, not motion capture"
    return Data(label, *_corpora(train, test), text.random_words)


def folder_data(folder: Path, size: Size, device: torch.device) -> Data:
    def warn(message: str) -> None:
        print(message, file=sys.stderr)

    train = humanml3d.read_folder(folder, "train", size.max_clips, warn)
    test = humanml3d.read_folder(folder, "test", size.max_clips, warn)
    if len(test) < 32:
        raise ValueError(f"R-precision needs 32 clips, but {folder / 'test.txt'} has {len(test)}")
    if test[0].features.size(1) != train[0].features.size(1):
        raise ValueError(f"the clips of train.txt and test.txt in {folder} differ in skeleton")
    encoder = text.t5(size.text_encoder, size.max_tokens, device)
    return Data(f"trained on {folder.resolve().name}", *_corpora(train, test), encoder)


def _corpora(train: Sequence[Clip], test: Sequence[Clip]) -> tuple[Corpus, Corpus]:
    longest = max(len(clip.features) for clip in train)
    frames = min(MAX_FRAMES, longest + -longest % STRIDE)
    statistics = Statistics.of(torch.cat([clip.features for clip in train]))
    return Corpus(train, frames, statistics), Corpus(test, frames, statistics)


@dataclass
class _Evaluator:
    matcher: Matcher
    clips: motion.ClipSet

    def embed_motion(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self.matcher.embed_motion(features, lengths)

    def embed_text(self, indices: Tensor) -> Tensor:
        tokens, mask = (part[indices].to(self.clips.lengths.device) for part in self.clips.cond[:2])
        return self.matcher.embed_captions(tokens, mask)


def run(data: Data, size: Size, device: torch.device, out: Path) -> dict[str, Any]:
    """Returns the study's results."""
    trainer = Trainer(data.train, data.encoder, size, device)
    features = data.train.features
    autoencoder, latents = trainer.autoencoder()
    latent = trainer.field("LFM", latents, STRIDE, 1)
    direct = trainer.field("CDFM", features, 1, size.patch)
    shape, decode = latents.shape[1:], autoencoder.decode
    student, matcher = trainer.student(latent, shape, GUIDANCE), trainer.matcher()
    trained = {
        "autoencoder": autoencoder,
        "LFM": latent,
        "CDFM": direct,
        "reflow": student,
        "evaluator": matcher,
    }
    models = {
        "LFM": motion.FlowModel(latent, shape, latent.unconditional, GUIDANCE, decode, STRIDE),
        "CDFM": motion.FlowModel(direct, features.shape[1:], direct.unconditional, GUIDANCE),
        "reflow": motion.FlowModel(student, shape, decoder=decode, stride=STRIDE),
    }
    if importlib.util.find_spec("flow_matching"):
        trained["HLFM"] = curved = trainer.hyperbolic_field("HLFM", latents)
        models["HLFM"] = replace(
            models["LFM"],
            field=curved,
            shape=(shape[0], shape[1] + 1),
            uncond=curved.unconditional,
            decoder=partial(curved.decode, autoencoder),
            curv=curved.curv,
        )
    else:
        print("left out HLFM: it needs lorentzflow[flow_matching]", file=sys.stderr)
    weights = {name: model.state_dict() for name, model in trained.items()}
    torch.save(weights | data.train.statistics._asdict(), out / "models.pt")

    test, skeleton = data.test, motion.skeleton_of(features.size(-1))
    mean, std = (part.to(device) for part in test.statistics)
    cond = (*data.encoder([test.captions[k] for k in test.first_captions]), test.lengths)
    clips = motion.ClipSet(test.lengths.to(device), cond, skeleton.joints, mean, std, test.features)
    evaluator = _Evaluator(matcher, clips)
    results = motion.run_study(
        models, clips, size.study, evaluator=evaluator, label=data.label, progress=print
    )
    motion.write_report(results, out)

    shown = _showcase(models, data.encoder, clips)
    animate(shown, skeleton, f"Samples of models {data.label}", out / "samples.gif")
    return results


def _showcase(
    models: dict[str, motion.FlowModel], encoder: text.Encoder, clips: motion.ClipSet
) -> dict[str, Tensor]:
    """The joints of a few samples, by title."""
    device, length = clips.lengths.device, int(clips.lengths.median())
    cond = [x.to(device) for x in (*encoder(PROMPTS), torch.full((len(PROMPTS),), length))]

    def features(name: str, steps: int) -> Tensor:
        model = models[name]
        noise = torch.randn(len(PROMPTS), *model.shape, device=device)
        z = flow.sample(
            model.field, noise, steps=steps, guidance=model.guidance, uncond=model.uncond, cond=cond
        ).state
        return z if model.decoder is None else model.decoder(z)

    waves, walks, _ = features("CDFM", 50)
    mean, std = clips.mean, clips.std
    shown = {
        f"LFM, 50 steps: {PROMPTS[2]}": features("LFM", 50)[2],
        f"reflow, 1 step: {PROMPTS[1]}": features("reflow", 1)[1],
        f"CDFM, 50 steps: {PROMPTS[0]}": waves,
        "CDFM, composed: those arms on walking legs": motion.compose(
            waves, walks, mean=mean, std=std
        ),
    }
    return {
        title: motion.recover_from_ric(x[:length], clips.joints_num, mean=mean, std=std)
        for title, x in shown.items()
    }
