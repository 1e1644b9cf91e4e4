import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits

import lorentzflow as lf
from lorentzflow.cli import demo, main
from lorentzflow.hfm import HFMClassifier


def test_info_prints_the_build(capsys):
    assert main(["info"]) == 0
    assert json.loads(capsys.readouterr().out) == lf.build_info()


def test_the_demo_reaches_93_percent(real_backend, capsys):
    assert main(["demo", "--device", real_backend.device]) == 0
    out, err = capsys.readouterr()
    rows = {line.split()[0]: line.replace("%", "").split()[1:] for line in out.splitlines() if line}
    ours, class_mean, steps, _ = map(float, rows["mean"])
    assert ours >= 93
    assert 85 < class_mean < ours
    assert 1 < steps < 10
    assert {"0", "1", "2", "training", "rollout,"} <= rows.keys()
    assert "100%" in err


def test_the_plain_geometry_does_the_same_work(real_backend):
    features, labels = load_digits(return_X_y=True)
    classifier = HFMClassifier(flow_updates=60, device=real_backend.device)
    classifier.fit(features[:160], labels[:160])
    work = demo.GeometryWork(classifier, features[160:400], labels[160:400])
    torch.testing.assert_close(
        work.training_step(work.plain), work.training_step(work.fused), rtol=1e-3, atol=1e-6
    )
    plain, fused = work.rollout(work.plain), work.rollout(work.fused)
    same = plain.steps == fused.steps  # rounding may put a row on the other side of the radius
    assert same.sum() >= len(same) - 1
    assert fused.steps.unique().numel() > 1
    torch.testing.assert_close(plain.scores[same], fused.scores[same], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(plain.state[same], fused.state[same], rtol=1e-4, atol=1e-4)


WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["numpy", "sklearn", "safetensors", "tqdm", "matplotlib"]))
import lorentzflow.hfm
from lorentzflow.cli import main
try:
    lorentzflow.hfm.HFMClassifier
except ImportError as error:
    print(error)
print(main(["info"]), main(["hfm", "predict", "x.npz", "--model", "x"]))
sys.argv[1:] = ["demo"]
runpy.run_module("lorentzflow", run_name="__main__")
"""


def test_torch_alone_is_enough_until_an_extra_is_needed():
    environment = {**os.environ, "PYTHONPATH": str(Path(lf.__file__).parents[1])}
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'lorentzflow[hfm]'" in done.stdout
    assert done.stdout.endswith("0 1\n")
    assert "pip install 'lorentzflow[hfm]'" in done.stderr
    assert "pip install 'lorentzflow[demo]'" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Classifier"):
        _ = lf.hfm.Classifier
