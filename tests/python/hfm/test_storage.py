"""The model file: every version opens, damage shows, and a save leaves nothing behind."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_classifier import X, Y, small

from lorentzflow.hfm import HFMClassifier, files

FORMAT_1 = Path(__file__).parents[1] / "data" / "hfm-format-1.safetensors"
FORMAT_2 = FORMAT_1.with_name("hfm-format-2.safetensors")
FORMAT_3 = FORMAT_1.with_name("hfm-format-3.safetensors")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model"):
        small().fit(X, Y).save(path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_format_1_file_still_opens():
    model = HFMClassifier.load(FORMAT_1)
    moved = model.transport([[1, 0.2, 0], [0.1, 0, 1]])
    assert moved.labels.tolist() == ["ant", "cat"]
    when_written = [[1.29168, 3.72404, 4.0799], [3.24288, 3.4084, 1.11807]]
    np.testing.assert_allclose(moved.scores, when_written, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": "4"}, "format version 4.*upgrade"),
        ({"format": "pt"}, "not a saved HFMClassifier"),
        ({"classes": '["ant"]'}, "damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, change, message):
    with safe_open(FORMAT_1, "pt") as file:
        save_file(load_file(FORMAT_1), tmp_path / "model", {**file.metadata(), **change})
    with pytest.raises(ValueError, match=message):
        HFMClassifier.load(tmp_path / "model")


def test_a_file_with_nan_weights_is_damaged(tmp_path):
    tensors = load_file(FORMAT_1)
    tensors["field.exit.bias"] = tensors["field.exit.bias"] * np.nan
    with safe_open(FORMAT_1, "pt") as file:
        save_file(tensors, tmp_path / "model", file.metadata())
    with pytest.raises(ValueError, match=r"damaged.*field\.exit\.bias has NaN"):
        HFMClassifier.load(tmp_path / "model")


def test_a_format_2_file_still_opens():
    model = HFMClassifier.load(FORMAT_2)
    assert model.feature_names_in_.tolist() == list("abcdefgh")
    moved = model.transport(np.eye(8)[[0, 2]] * 50 + 1)
    assert moved.labels.tolist() == ["ant", "cat"]
    when_written = [[4.1088, 12.60822, 12.73325], [12.1368, 13.03536, 4.08061]]
    np.testing.assert_allclose(moved.scores, when_written, rtol=1e-4)


def test_a_format_3_file_still_opens():
    moved = HFMClassifier.load(FORMAT_3).transport(np.eye(8)[[0, 2]] * 50 + 1)
    assert moved.labels.tolist() == ["ant", "cat"]
    when_written = [[2.25444, 6.14648, 6.03759], [5.987, 6.16398, 2.2409]]
    np.testing.assert_allclose(moved.scores, when_written, rtol=1e-4)


@pytest.mark.parametrize("source", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_an_older_model_saved_again_predicts_as_before(tmp_path, source):
    old = HFMClassifier.load(source)
    old.save(tmp_path / "model")
    x = np.random.default_rng(0).uniform(size=(5, old.n_features_in_))
    again = HFMClassifier.load(tmp_path / "model")
    assert not any([again.whiten, again.blend, again.pull])
    np.testing.assert_array_equal(again.predict_proba(x), old.predict_proba(x))


def test_a_format_1_file_keeps_the_papers_radius_and_its_lengths_when_saved_again(tmp_path):
    x = np.eye(100)
    model = small(stop_factor="paper", pull=False).fit(x, np.arange(100))
    model.model_.lengths = (0, np.inf)
    model.save(tmp_path / "new")
    with safe_open(tmp_path / "new", "pt") as file, safe_open(FORMAT_1, "pt") as first:
        metadata = {key: file.metadata()[key] for key in first.metadata()}
    settings = json.dumps({**json.loads(metadata["settings"]), "stop_factor": None})
    metadata.update(format_version="1", settings=settings)
    save_file(load_file(tmp_path / "new"), tmp_path / "old", metadata)
    HFMClassifier.load(tmp_path / "old").save(tmp_path / "again")
    for name in ("old", "again"):
        loaded = HFMClassifier.load(tmp_path / name, device="cpu")
        np.testing.assert_array_equal(loaded.transport(3 * x).scores, model.transport(3 * x).scores)


@pytest.mark.parametrize("source", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_a_zeroed_end_is_damage(tmp_path, source):
    data = source.read_bytes()
    (tmp_path / "model").write_bytes(data[: -len(data) // 10].ljust(len(data), b"\0"))
    with pytest.raises(ValueError, match="damaged"):
        HFMClassifier.load(tmp_path / "model")


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    data = FORMAT_2.read_bytes()
    for position in range(0, len(data), 7):
        damaged = bytearray(data)
        damaged[position] ^= 1
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"damaged|not a complete|not a saved|upgrade"):
            HFMClassifier.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("before", "after"),
    [(b'"format_version":"2"', b'"format_version":"1"'), (b"sha256", b"sha257"), (b"ant", b"elk")],
)
def test_the_checksum_covers_the_metadata(tmp_path, before, after):
    (tmp_path / "model").write_bytes(FORMAT_2.read_bytes().replace(before, after))
    with pytest.raises(ValueError, match="do not match its checksum"):
        HFMClassifier.load(tmp_path / "model")


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    program = (
        "import os, runpy, signal, sys\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        "runpy.run_path(sys.argv[1])['write_atomically'](sys.argv[2], b'new')"
    )
    killed = subprocess.run([sys.executable, "-c", program, files.__file__, tmp_path / "first"])
    assert killed.returncode == -signal.SIGKILL
    (tmp_path / ".notes.partial").write_text("not ours")
    small().fit(X, Y).save(tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "second"]


@pytest.mark.parametrize(("module", "call"), [(os, "fsync"), (fcntl, "flock")])
def test_two_writers_in_one_folder_both_finish(tmp_path, monkeypatch, module, call):
    def interrupted(*arguments):
        monkeypatch.undo()
        files.write_atomically(tmp_path / "b", b"second")
        getattr(module, call)(*arguments)

    monkeypatch.setattr(module, call, interrupted)
    files.write_atomically(tmp_path / "a", b"first")
    written = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert written == {"a": b"first", "b": b"second"}
