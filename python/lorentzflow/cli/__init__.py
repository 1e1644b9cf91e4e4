"""The command line. A command imports its optional packages only when it runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from lorentzflow import build_info
from lorentzflow._extras import MissingExtraError, needs_extra

_SOURCES = "A file is .npz, .npy, .pt, .pth or .safetensors. FILE:NAME picks one of its arrays."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except (ValueError, OSError, MissingExtraError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _info(options: argparse.Namespace) -> None:
    print(json.dumps(build_info(), indent=2))


def _demo(options: argparse.Namespace) -> None:
    with needs_extra("demo", "the demo"):
        from lorentzflow.cli import demo
    demo.run(options.device)


def _hfm(options: argparse.Namespace) -> None:
    with needs_extra("hfm", f"hfm {options.action}"):
        from lorentzflow.cli import hfm
    (hfm.train if options.action == "train" else hfm.predict)(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m lorentzflow", description="Fused Lorentz-geometry ops for PyTorch."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print how the extension was built").set_defaults(run=_info)
    demo = commands.add_parser("demo", help="16-shot Hyperbolic Flow Matching on digits")
    demo.set_defaults(run=_demo)
    hfm = commands.add_parser("hfm", help="classify your own features")
    hfm.set_defaults(run=_hfm)
    actions = hfm.add_subparsers(dest="action", required=True)

    train = actions.add_parser("train", help="fit a classifier and save it", epilog=_SOURCES)
    train.add_argument("data", help="features; optionally labels, prototypes and a test split")
    train.add_argument("--model", type=Path, required=True, help="the .safetensors file to write")
    _add_labels_and_layout(train, "--", "data")
    train.add_argument("--test", metavar="FILE", help="features to score; optionally their labels")
    _add_labels_and_layout(train, "--test-", "--test")
    train.add_argument("--prototypes", metavar="FILE", help="a vector a class, such as its text's")
    _add_layout(train, "--prototypes-", "--prototypes")
    train.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of HFMClassifier, such as flow_updates=3000; may be repeated",
    )
    train.add_argument("--quiet", action="store_true", help="show no progress bar or table")
    train.add_argument(
        "--no-baselines", action="store_true", help="skip zero-shot, class mean and linear probe"
    )

    predict = actions.add_parser(
        "predict", help="label features with a saved classifier", epilog=_SOURCES
    )
    predict.add_argument("data", help="features; optionally labels to score")
    predict.add_argument("--model", type=Path, required=True, help="the .safetensors file to read")
    _add_labels_and_layout(predict, "--", "data")

    for action in (train, predict):
        action.add_argument("--plot", type=Path, help="draw trajectories to a .png, .svg or .pdf")
        action.add_argument("--force", action="store_true", help="replace existing output files")
    for command in (demo, train, predict):
        command.add_argument("--device", help="cpu or cuda; by default the GPU, if there is one")
    return parser


def _add_labels_and_layout(parser: argparse.ArgumentParser, prefix: str, owner: str) -> None:
    parser.add_argument(
        f"{prefix}labels", metavar="FILE", help=f"labels or one-hot rows, if {owner} has none"
    )
    _add_layout(parser, prefix, owner)


def _add_layout(parser: argparse.ArgumentParser, prefix: str, owner: str) -> None:
    parser.add_argument(
        f"{prefix}layout",
        choices=["rows", "columns"],
        help=f"which are the vectors of {owner}; needed only for a square matrix",
    )
