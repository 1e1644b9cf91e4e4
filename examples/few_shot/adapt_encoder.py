"""Few-shot adaptation of a pretrained encoder, from a folder with one subfolder a class.

    pip install 'lorentzflow[hfm]' transformers torchvision pillow
    python examples/few_shot/adapt_encoder.py photos/ --shots 16

With CLIP, the prototypes are the embeddings of the folders' names. With an encoder that has no text
side, such as facebook/dinov2-small, they are class means.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers  # type: ignore[import-not-found, unused-ignore]
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from lorentzflow.hfm import HFMClassifier
from lorentzflow.hfm.baselines import nearest_class_mean, zero_shot
from lorentzflow.hfm.evaluation import few_shot_split

BATCH = 16
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


class Encoder:
    """Unit features from a transformers model, given by its hub name or its folder."""

    def __init__(self, name: str) -> None:
        library: Any = transformers
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self.model = library.AutoModel.from_pretrained(name).to(self.device).eval()
            self.reads_text = hasattr(self.model, "get_text_features")
            self.processor = library.AutoImageProcessor.from_pretrained(name)
            self.tokenizer = (
                library.AutoTokenizer.from_pretrained(name) if self.reads_text else None
            )
        except OSError as error:
            raise OSError(f"cannot load {name}; --encoder takes another: {error}") from error

    @torch.no_grad()
    def images(self, paths: list[Path]) -> Tensor:
        encode = self.model.get_image_features if self.reads_text else self.model
        features = []
        for start in tqdm(range(0, len(paths), BATCH), desc="encoding", unit="batch"):
            images = [read_image(path) for path in paths[start : start + BATCH]]
            pixels = self.processor(images=images, return_tensors="pt")["pixel_values"]
            features.append(pooled(encode(pixel_values=pixels.to(self.device))))
        return torch.cat(features)

    @torch.no_grad()
    def texts(self, texts: list[str]) -> Tensor:
        assert self.tokenizer is not None
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return pooled(self.model.get_text_features(**tokens.to(self.device)))


def pooled(output: Any) -> Tensor:
    features = output if isinstance(output, Tensor) else output.pooler_output
    return normalize(features.flatten(1).float(), dim=-1).cpu()


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise OSError(f"cannot read the image {path}: {error}") from error


def list_images(folder: Path) -> tuple[list[Path], list[str]]:
    """Each image under a subfolder, and that subfolder's name. Hidden files are left out."""
    paths, labels = [], []
    for subfolder in sorted(path for path in folder.iterdir() if path.is_dir()):
        for path in sorted(subfolder.rglob("*")):
            hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if path.suffix.lower() in SUFFIXES and not hidden:
                paths.append(path)
                labels.append(subfolder.name)
    if len(set(labels)) < 2:
        raise ValueError(f"{folder} needs images in at least 2 subfolders, has {len(set(labels))}")
    return paths, labels


def adapt(options: argparse.Namespace) -> dict[str, Any]:
    for output in (options.features, options.model):
        if output and (output.exists() or not output.parent.is_dir()):
            raise ValueError(f"{output} must be a new file in an existing folder")
    paths, names = list_images(options.folder)
    labels = np.array(names)
    classes = np.unique(labels)
    train, test = few_shot_split(labels, options.shots, options.seed)

    encoder = Encoder(options.encoder)
    features = encoder.images(paths).numpy()
    arrays: dict[str, Any] = {"features": features, "labels": labels}
    predictions = {
        "nearest class mean": nearest_class_mean(features[train], labels[train], features[test])
    }
    if encoder.reads_text:
        prompts = [options.prompt.replace("{}", name.replace("_", " ")) for name in classes]
        arrays.update(prototypes=encoder.texts(prompts).numpy(), classes=classes)
        predictions["zero-shot"] = classes[zero_shot(arrays["prototypes"], features[test])]
    if options.features:
        with options.features.open("xb") as file:
            np.savez(file, **arrays)

    classifier = HFMClassifier(random_state=options.seed, verbose=True)
    classifier.fit(features[train], labels[train], arrays.get("prototypes"))
    predictions["HFM"] = classifier.predict(features[test])
    if options.model:
        classifier.save(options.model)
    return {
        "encoder": options.encoder,
        "prototypes": "text" if encoder.reads_text else "class means",
        "test_images": len(test),
        "accuracy": {name: float(np.mean(p == labels[test])) for name, p in predictions.items()},
        "curvature": classifier.curv_,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="one subfolder of images for each class")
    parser.add_argument("--encoder", default="openai/clip-vit-base-patch32", help="name or folder")
    parser.add_argument("--shots", type=int, default=16, help="images a class to train on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--prompt", default="a photo of a {}.", help="{} is the class's name")
    parser.add_argument("--features", type=Path, help="save every image's features to this .npz")
    parser.add_argument("--model", type=Path, help="save the classifier to this .safetensors")
    options = parser.parse_args()
    if "{}" not in options.prompt:
        parser.error("--prompt must contain {}")
    try:
        print(json.dumps(adapt(options), indent=2))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
