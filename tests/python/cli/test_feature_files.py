"""A file as few-shot code saves it gives a clean file's result, or a message with the cause."""

from pathlib import Path

import numpy as np
import pytest
import test_hfm
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.functional import normalize, one_hot

from lorentzflow.cli.feature_files import Reader
from lorentzflow.cli.orientation import Layout

run = test_hfm.run
TRAIN = f"train --model model --force --quiet {test_hfm.SMALL}"

# Every float type holds these values exactly.
X, Y = (64 * torch.tensor(test_hfm.X)).round().float() / 64, torch.tensor(test_hfm.Y)
TEST_X, TEST_Y, P = X[:5] + X[5:10], Y[:5], X[[1, 2, 0]]
HOT, TEST_HOT = one_hot(Y), one_hot(TEST_Y)
CLEAN = {
    "features": X,
    "labels": Y,
    "prototypes": P,
    "test_features": TEST_X,
    "test_labels": TEST_Y,
}
TEST_AND_TEXT = {"test_features": TEST_X, "test_labels": TEST_Y, "prototypes": P}


def write(files):
    for name, contents in files.items():
        if name.endswith(".npz"):
            np.savez(name, **contents) if isinstance(contents, dict) else np.savez(name, *contents)
        elif name.endswith(".npy"):
            np.save(name, contents)
        elif name.endswith(".safetensors"):
            save_file({key: value.contiguous().clone() for key, value in contents.items()}, name)
        else:
            torch.save(contents, name)


def outcome(run, arguments):
    """The scores, and the checksum of the trained model."""
    result = run(f"{TRAIN} {arguments}")
    del result["train"]["source"], result["test"]["source"], result["stderr"]
    with safe_open("model", framework="pt") as model:
        return result, model.metadata()["sha256"]


SAVED = {
    "Tip-Adapter": (
        {
            "keys.pt": X.half().T,
            "values.pt": HOT.half(),
            "f.pt": TEST_X.half(),
            "l.pt": TEST_Y,
            "text.pt": P.half().T,
        },
        "keys.pt --labels values.pt --test f.pt --test-labels l.pt --prototypes text.pt",
    ),
    "CoOp": (
        {
            "a.npz": {"feature_list": X.tolist(), "label_list": Y.tolist()},
            "b.npz": {"feature_list": TEST_X.tolist(), "label_list": TEST_Y.tolist()},
            "p.npy": P,
        },
        "a.npz --test b.npz --prototypes p.npy",
    ),
    "scikit-learn": (
        {
            "a.npz": {
                "X_train": X,
                "y_train": Y,
                "X_val": X + 1,
                "y_val": Y,
                "X_test": TEST_X,
                "y_test": TEST_Y,
                "text_features": P,
                "class_names": ["z", "b", "c"],
            }
        },
        "a.npz",
    ),
    "nested dicts": (
        {
            "a.pth": {
                "train": {"features": X, "labels": Y.tolist(), "paths": ["a.png"] * 24},
                "val": {"features": TEST_X, "labels": TEST_Y},
            },
            "p.pth": {"features": P.flip(0), "labels": torch.tensor([2, 1, 0]), "names": {0: "a"}},
        },
        "a.pth --test a.pth:val/features --prototypes p.pth",
    ),
    "safetensors": ({"a.safetensors": {**CLEAN, "features": X.bfloat16().T}}, "a.safetensors"),
    "pairs": (
        {"a.pt": (X, Y), "b.npz": (TEST_X, TEST_HOT), "p.npz": {"anything": P}},
        "a.pt --test b.npz --prototypes p.npz",
    ),
    "lists of batches and rows": (
        {
            "a.pt": {"feats": list(X.split(10)), "targets": list(Y.split(10)), "prototypes": P},
            "b.pt": [TEST_X, TEST_Y],
        },
        "a.pt --test b.pt",
    ),
    "a list of rows": ({"a.pt": {**CLEAN, "features": list(X), "labels": list(Y)}}, "a.pt"),
    "gradients": (
        {"a.pt": {**CLEAN, "features": X.bfloat16().requires_grad_(), "labels": HOT.byte()}},
        "a.pt",
    ),
    "spare axes": (
        {"a.npz": {**CLEAN, "features": X[:, None], "labels": Y[None], "prototypes": P[..., None]}},
        "a.npz",
    ),
    "all transposed": (
        {
            "x.npy": X.T,
            "y.npy": HOT.T.bool(),
            "b.npz": {"X": TEST_X.T, "y": TEST_HOT.T},
            "p.npy": P.T,
        },
        "x.npy --labels y.npy --test b.npz --prototypes p.npy",
    ),
    "named arrays": (
        {"a.npz": {"clip": X, "dino": X + 1, "species": Y, **TEST_AND_TEXT}},
        "a.npz:clip --labels a.npz:species",
    ),
    "the documented name first": ({"a.npz": {**CLEAN, "X": X + 1, "y": Y.flip(0)}}, "a.npz"),
    "its own test file": ({"a.npz": CLEAN}, "a.npz --test a.npz"),
}


@pytest.mark.parametrize(("files", "arguments"), SAVED.values(), ids=SAVED)
def test_the_result_is_a_clean_files(run, files, arguments):
    write({**files, "clean.npz": CLEAN})
    assert outcome(run, arguments) == outcome(run, "clean.npz")


def test_tensors_saved_from_a_gpu(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        write({"a.pt": CLEAN, "clean.npz": CLEAN})
    assert b"cuda:7" in Path("a.pt").read_bytes()
    assert outcome(run, "a.pt") == outcome(run, "clean.npz")


def test_predict_goes_by_the_models_width(run):
    write({"x.pt": X.T, "y.pt": HOT, "one.npy": X[:1].T, "hot.npy": HOT[:1]})
    write({"split.npz": {"X_train": X, "y_train": Y, "X_test": X[:4], "y_test": Y[:4]}})
    run(f"{TRAIN} data.npz")
    for arguments, rows in [
        ("x.pt --labels y.pt", 24),
        ("one.npy --labels hot.npy", 1),
        ("split.npz", 4),
    ]:
        result = run(f"predict {arguments} --model model")
        assert (result["predictions"], result["accuracy"]) == (Y[:rows].tolist(), 1)
    assert "shape (1,)" in run("predict one.npy --labels split.npz --model model", fails=True)


SQUARE = X[:6]


@pytest.mark.parametrize(
    ("name", "saved", "layout", "expected", "remark"),
    [
        ("X", normalize(SQUARE), None, normalize(SQUARE), ""),
        ("keys", normalize(SQUARE).T.half(), None, normalize(SQUARE).half(), "each column"),
        ("features", normalize(SQUARE).T, None, normalize(SQUARE), "each column"),
        ("features", SQUARE, None, SQUARE, "taking the rows"),
        ("X", SQUARE, "rows", SQUARE, ""),
        ("features", SQUARE.T, "columns", SQUARE, ""),
    ],
)
def test_what_settles_a_square_matrix(tmp_path, capsys, name, saved, layout, expected, remark):
    torch.save({name: saved, "labels": Y[:6]}, tmp_path / "a.pt")
    train = Reader().training_set(tmp_path / "a.pt", None, Layout("--layout", layout))
    assert torch.equal(train.features, expected.double())
    notes = capsys.readouterr().err
    assert remark in notes if remark else not notes


def test_one_shot_one_hot_labels_are_a_row_a_sample(run):
    write({"keys.pt": X[:3].T, "values.pt": HOT[:3].half()})
    result = run(f"{TRAIN} keys.pt --labels values.pt --test data.npz")
    assert result["baselines"]["class_mean"] == 1
    assert "one-hot labels are square" in result["stderr"]


@pytest.mark.parametrize("prototypes", [torch.eye(3, 6), torch.eye(6)[[0, 4, 1, 2, 5]]])
def test_an_empty_one_hot_column_keeps_the_others_numbers(run, prototypes):
    labels = torch.tensor([0, 2, 3])[Y]
    arrays = {"X": X, "y": one_hot(labels, 5), "X_test": X, "y_test": labels}
    write({"a.npz": {**arrays, "prototypes": prototypes}})
    result = run(f"{TRAIN} a.npz")
    assert (result["classes"], result["baselines"]["zero_shot"]) == ([0, 2, 3], 1)
    assert "one-hot columns 1, 4" in result["stderr"]


def test_class_names_order_the_prototypes_of_named_labels(run):
    names = test_hfm.NAMES
    text = {"text_features": torch.eye(3, 6).flip(0), "class_names": names[::-1]}
    write({"a.npz": {"X": X, "y": names[Y], **text}})
    assert run(f"{TRAIN} a.npz")["baselines"]["zero_shot"] == 1


@pytest.mark.parametrize(
    ("extra", "remark"),
    [
        ({"text_features": X}, "no prototypes, since prototypes have 24 rows"),
        ({"X_test": X}, "no test accuracy, since no labels go with X_test"),
        (
            {"X_test": X, "y_test": torch.full([24], -1)},
            "no test accuracy, since none of the labels",
        ),
        ({"val_features": X, "val_labels": Y}, "ignoring val_features, val_labels"),
    ],
)
def test_extra_arrays_that_do_not_fit_are_noted(run, extra, remark):
    write({"a.npz": {"features": X, "labels": Y, **extra}})
    result = run(f"{TRAIN} a.npz")
    assert (result["prototypes"], "test" in result) == ("class means", False)
    assert remark in result["stderr"]


def split(labels, test_labels):
    return {
        "a.npz": {"X": X, "y": labels},
        "b.npz": {"X": X, "y": test_labels},
    }, "a.npz --test b.npz"


REFUSED = {
    "X and embeddings could each be the features; name one, as in FILE:X": (
        {"a.npz": {"X": X, "embeddings": X, "y": Y}},
        "a.npz",
    ),
    "features and train_features could each be": (
        {"a.npz": {**CLEAN, "train_features": X}},
        "a.npz",
    ),
    "y and targets could each be the labels": ({"a.npz": {"X": X, "y": Y, "targets": Y}}, "a.npz"),
    "no array is named 'x' (found: features, labels)": ({}, "data.npz:x"),
    "(found: arr_0, arr_1, arr_2, arr_3); name it": ({"a.pt": (X, Y, X, Y)}, "a.pt"),
    "no labels go with X (found: X, X_test, y_test); pass --labels": (
        {"a.npz": {"X": X, "X_test": X, "y_test": Y}},
        "a.npz",
    ),
    "other has no labels of its own": (
        {"a.npz": {"X": X, "y": Y, "other": X.flip(0)}},
        "a.npz --test a.npz:other",
    ),
    "f.pt: no labels go with the features (found: a single array); pass --test-labels": (
        {"f.pt": X},
        "data.npz --test f.pt",
    ),
    "no test split for --test-labels": ({"l.pt": Y}, "data.npz --test-labels l.pt"),
    "pass --layout rows or": ({"x.pt": SQUARE, "y.pt": Y[:6]}, "x.pt --labels y.pt"),
    "pass --test-layout rows or": ({"b.pt": (SQUARE, Y[:6])}, "data.npz --test b.pt"),
    "pass --prototypes-layout rows or": ({"p.pt": SQUARE}, "data.npz --prototypes p.pt"),
    # These labels fit the columns only by chance: it is the rows that have length 1.
    "y.pt: labels must have shape (24,)": (
        {"x.pt": normalize(X), "y.pt": Y[:6]},
        "x.pt --labels y.pt",
    ),
    "p.pt: prototypes have 2 rows": ({"p.pt": P[:2].T}, "data.npz --prototypes p.pt"),
    "sample 0 has the value 0.125. If they are soft": split(HOT * 0.625 + 0.125, Y),
    "sample 1 has 2 classes": split(HOT | torch.tensor([0, 0, 1]), Y),
    "sample 0 has 0 classes": split(HOT[:, :2], Y),
    "columns 0 to 2, but these labels include 3": split(HOT, Y + 1),
    "but these labels include 'café'": split(HOT, test_hfm.NAMES[Y]),
    "columns 0 to 2 are not the training labels (1, 2, 3)": split(Y + 1, HOT),
    "columns 0 to 1 are not the training labels": split(Y, one_hot(Y % 2)),
    "have 2 columns, and those for training 3": split(HOT, one_hot(Y % 2)),
    "Python objects (numpy.": ({"a.pt": {"features": X.numpy(), "labels": Y}}, "a.pt"),
    "a.npy: the file holds Python objects": ({"a.npy": {"features": X.numpy()}}, "a.npy"),
    "features is not one array": ({"a.pt": {"features": [[1], [2, 3]], "labels": Y}}, "a.pt"),
    "features must have shape (rows, width), got (24,)": ({"a.pt": (Y, Y)}, "a.pt"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_or_wrong_is_named(run, message):
    files, arguments = REFUSED[message]
    write(files)
    assert message in run(f"{TRAIN} {arguments}", fails=True)
    assert not Path("model").exists()


def test_a_torch_file_is_never_unpickled(run):
    write({"a.pt": {**CLEAN, "extra": test_hfm.Touch()}})
    error = run(f"{TRAIN} a.pt", fails=True)
    assert "would have to be unpickled" in error
    assert "weights_only" not in error
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npy"])
def test_damaged_files_are_named(run, name):
    write({name: X if name == "a.npy" else CLEAN})
    whole = Path(name).read_bytes()
    for data in (b"", b"1,2,3\n", whole[:20], whole[:-30]):
        Path(name).write_bytes(data)
        assert run(f"{TRAIN} {name}", fails=True).startswith(f"error: {name}: the file is ")
