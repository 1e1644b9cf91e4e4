import json
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import lorentzflow as lf
from lorentzflow.cli import comparison, main
from lorentzflow.hfm import HFMClassifier, baselines, picture

Y = np.tile([2, 0, 1], 8)
X = np.eye(3, 6)[Y] + 0.1 * np.random.default_rng(0).normal(size=(24, 6))
NAMES = np.array(["ant", "bee", "café"])
SMALL = "--set width=8 --set alignment_updates=2 --set flow_updates=3"
TRAIN = f"train data.npz --model model {SMALL}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an hfm command beside data.npz. Gives its JSON, or with `fails` its message."""
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", features=X, labels=Y)

    def run(command, fails=False):
        status = main(["hfm", *command.split()])
        out, err = capsys.readouterr()
        assert status == fails, err
        return err if fails else {**json.loads(out), "stderr": err}

    return run


def test_train_then_predict(run):
    np.savez("test.npz", features=X[:4], labels=[2, 0, 0, 7])
    trained = run(f"{TRAIN} --test test.npz --plot disk.png")
    assert trained["classes"] == [0, 1, 2]
    assert trained["curvature"] > 0
    assert (trained["test"]["accuracy"], trained["test"]["unknown_labels"]) == (0.5, 1)
    assert "100%" in trained["stderr"]
    assert np.ptp(imread("disk.png")[..., :3], axis=-1).max() > 0.5  # there is colour

    np.savez("new.npz", features=X, lables=Y)
    predicted = run("predict new.npz --model model --plot disk.svg")
    assert predicted["predictions"] == Y.tolist()
    assert "accuracy" not in predicted
    assert "ignoring lables" in predicted["stderr"]
    assert "<svg" in Path("disk.svg").read_text()


@pytest.mark.parametrize(
    ("features", "labels", "expected"),
    [
        (X.astype(np.float16), Y.astype(np.uint8), Y),
        (np.asfortranarray(X), Y[:, None].astype(float), Y),
        ((100 * X).astype(np.int16), NAMES[Y], NAMES[Y]),
        (X.astype(">f4"), np.char.encode(NAMES, "utf-8")[Y], NAMES[Y]),
    ],
)
def test_files_as_users_save_them(run, features, labels, expected):
    paths = np.array([Path("a.png")] * 24)  # pickled, and never opened
    np.savez_compressed("data.npz", features=features, labels=labels, paths=paths)
    run(TRAIN)
    result = run("predict data.npz --model model")
    assert result["predictions"] == expected.tolist()
    assert result["accuracy"] == 1


@pytest.mark.parametrize(
    "labels",
    [np.full(24, -1), np.full(24, np.nan), np.full(24, ""), np.full(24, None), np.array([]), None],
    ids=["-1", "NaN", "blank", "objects", "empty", "None"],
)
def test_placeholder_labels_still_get_predictions(run, labels):
    run(TRAIN)
    np.savez("new.npz", features=X, labels=labels)
    result = run("predict new.npz --model model --plot disk.svg")
    assert result["predictions"] == Y.tolist()
    assert "accuracy" not in result
    assert "new.npz: no accuracy, since" in result["stderr"]


def test_a_model_fitted_on_bytes_labels_scores_them(run):
    labels = np.char.encode(NAMES, "utf-8")[Y]
    HFMClassifier(flow=False).fit(X, labels).save("model")
    np.savez("data.npz", features=X, labels=labels)
    result = run("predict data.npz --model model")
    assert (result["predictions"], result["accuracy"]) == (NAMES[Y].tolist(), 1)


def test_float_labels_of_two_widths_are_the_same_labels(run):
    wide = np.array([0.1, 0.7, 2])
    narrow = wide.astype(np.float32)
    np.savez("data.npz", features=X, labels=wide[Y], prototypes=np.eye(3, 6), classes=narrow)
    np.savez("test.npz", features=X, labels=narrow[Y])
    assert run(f"{TRAIN} --test test.npz --set stop_factor=paper")["test"]["accuracy"] == 1


def test_classes_say_whose_each_prototype_is(run):
    order = [2, 0, 1]
    prototypes = np.eye(3, 6)[order]
    np.savez("data.npz", features=X, labels=NAMES[Y], prototypes=prototypes, classes=NAMES[order])
    result = run(f"{TRAIN} --set flow=False --set alignment=false --quiet")
    assert (result["prototypes"], result["train"]["accuracy"]) == ("given", 1)
    assert result["stderr"] == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": None, "Z": X}, "no array is named 'features' or the like (found: labels, Z)"),
        ({"labels": None}, "no labels go with features (found: features)"),
        ({"features": np.where(Y[:, None] == 1, np.nan, X)}, "NaN or infinity in rows 2, 5"),
        ({"features": X[:0], "labels": Y[:0]}, "no rows"),
        ({"features": X[:20]}, "labels must have shape (20,)"),
        ({"labels": np.zeros(24, int)}, "only one class, 0"),
        ({"labels": NAMES[Y].astype(object)}, "np.asarray(labels, dtype=str)"),
        ({"prototypes": np.eye(3, 4)}, "prototypes have width 4"),
        ({"prototypes": np.eye(3, 6), "classes": [0, 1, 1]}, "classes name 1 more than once"),
    ],
)
def test_bad_arrays_are_named(run, change, message):
    arrays = {"features": X, "labels": Y, **change}
    np.savez("data.npz", **{name: value for name, value in arrays.items() if value is not None})
    error = run(TRAIN, fails=True)
    assert error.splitlines()[-1].startswith("error: data.npz: ")
    assert message in error
    assert not Path("model").exists()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(run):
    np.savez("data.npz", features=np.array([Touch()]), labels=Y)
    assert "Python objects" in run(TRAIN, fails=True)
    torch.save(Touch(), "data.npz")
    assert "torch.save" in run(TRAIN, fails=True)
    assert "not a complete safetensors" in run("predict x.npz --model data.npz", fails=True)
    assert not Path("unpickled").exists()


def test_other_files_are_named(run):
    whole = Path("data.npz").read_bytes()
    np.save("one.npy", X)
    for data, message in [
        (whole[:700], "truncated or damaged"),
        (whole[:500] + b"\0" * 8 + whole[508:], "truncated or damaged"),
        (b"", "truncated or damaged"),
        (b"1,2,3\n", "not an .npz"),
        (Path("one.npy").read_bytes(), "(found: a single array); pass --labels"),
    ]:
        Path("data.npz").write_bytes(data)
        assert message in run(TRAIN, fails=True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--set stpes=3", "NAME is one of"),
        ("--set steps=many", "steps must be an integer of at least 1, got 'many'"),
        ("--test missing.npz", "No such file or directory: 'missing.npz'"),
        ("--test narrow.npz", "narrow.npz: features have width 5"),
        ("--test named.npz", "named.npz: none of the labels"),
        ("--model nowhere/model", "the folder is missing"),
        ("--model data.npz --force", "named twice"),
        ("--test-labels named.npz:labels --model named.npz --force", "named twice"),
        ("--plot disk.doc", "must end in .png"),
        ("--plot disk.png --set geometry=euclidean", "needs geometry 'hyperbolic'"),
    ],
)
def test_mistakes_show_before_training(run, extra, message):
    np.savez("narrow.npz", features=X[:, :5], labels=Y)
    np.savez("named.npz", features=X, labels=NAMES[Y])
    error = run(f"{TRAIN} {extra}", fails=True)
    assert error.startswith("error: ")
    assert message in error


def test_the_baselines_are_scored_on_the_test_rows_if_there_are_any(run):
    np.savez("data.npz", features=X, labels=NAMES[Y], prototypes=np.eye(3, 6)[[0, 2, 1]])
    np.savez("test.npz", features=X[:4], labels=["café", "ant", "bee", "dog"])
    result = run(f"{TRAIN} --test test.npz")
    expected = {"scored_on": "test", "zero_shot": 0.25, "class_mean": 0.75, "linear_probe": 0.75}
    assert result["baselines"] == expected
    assert "linear probe   75.0%" in result["stderr"]
    assert "1 of 4 labels are no training class" in result["stderr"]

    np.savez("data.npz", features=X, labels=Y)
    expected = {"scored_on": "train", "zero_shot": None, "class_mean": 1, "linear_probe": 1}
    assert run(f"{TRAIN} --force")["baselines"] == expected
    assert "baselines" not in run(f"{TRAIN} --force --no-baselines")


def test_a_baseline_never_costs_the_model(run, monkeypatch):
    monkeypatch.setattr(baselines, "linear_probe", Mock(side_effect=KeyboardInterrupt))
    assert main(["hfm", *TRAIN.split()]) == 130
    assert run("predict data.npz --model model")["accuracy"] == 1

    monkeypatch.setattr(baselines, "linear_probe", Mock(side_effect=MemoryError))
    result = run(f"{TRAIN} --force")
    assert (result["baselines"]["class_mean"], result["baselines"]["linear_probe"]) == (1, None)
    assert "no linear probe, which failed: MemoryError" in result["stderr"]

    monkeypatch.setattr(comparison, "MAX_PROBE_SIZE", X.size)
    assert "no linear probe, which is slow" in run(f"{TRAIN} --force")["stderr"]


def test_a_model_is_replaced_only_by_force(run):
    Path("model").write_text("precious")
    assert "--force" in run(TRAIN, fails=True)
    assert Path("model").read_text() == "precious"
    run(f"{TRAIN} --force")
    np.savez("narrow.npz", features=X[:, :5])
    assert "width 5" in run("predict narrow.npz --model model", fails=True)
    Path("model").write_bytes(Path("model").read_bytes()[:-9])
    assert "not a complete safetensors" in run("predict data.npz --model model", fails=True)


def test_the_picture_keeps_radii_and_points_at_the_near_prototype():
    curv, directions = 0.25, torch.eye(5)
    prototypes, points = lf.expmap0(0.5 * directions, curv), lf.expmap0(3 * directions, curv)
    bearings = picture.class_bearings(prototypes, curv)
    drawn = picture.disk_positions(points, prototypes, bearings, curv)
    torch.testing.assert_close(drawn, math.tanh(math.sqrt(curv) * 3 / 2) * bearings)
