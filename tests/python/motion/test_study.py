import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch

import lorentzflow
from lorentzflow import flow, motion
from lorentzflow.motion import correlation
from lorentzflow.motion._batch import Batch

COUNT, FRAMES, JOINTS, FEATURES = 40, 8, 3, 10
SETTINGS = motion.StudySettings(
    clips=32, replications=2, batch_size=20, reference_steps=8, budgets=(1, 4), guidances=(1, 2)
)


def field(z, t, bend):
    """Each clip bends by its own amount, which is then what its error follows."""
    return bend[:, None, None] * (3 * t[:, None, None]).sin() * (1 + 0.01 * z) + 0.3


def uncond(z, t, bend):
    return torch.full_like(z, 0.3)


def decoder(z):
    return 0.05 * z.repeat_interleave(2, 1).repeat(1, 1, 2)


class MeanPose:
    def __init__(self, features):
        self.features = features

    def embed_motion(self, features, lengths):
        return features[:, :3].mean(1)

    def embed_text(self, indices):
        return self.embed_motion(self.features[indices], None)


MODELS = {
    "latent": motion.FlowModel(field, (FRAMES // 2, FEATURES // 2), uncond, 2.0, decoder, 2),
    "direct": motion.FlowModel(flow.Student(field, 2.0), (FRAMES, FEATURES), uncond),
}


@pytest.fixture(scope="module")
def clips():
    generator = torch.Generator().manual_seed(5)
    features = torch.randn(COUNT, FRAMES, FEATURES, generator=generator)
    lengths = torch.randint(5, FRAMES + 1, (COUNT,), generator=generator)
    return motion.ClipSet(lengths, (torch.logspace(-2, 0, COUNT),), JOINTS, features=features)


@pytest.fixture(scope="module")
def results(clips):
    evaluator = MeanPose(clips.features)
    return motion.run_study(MODELS, clips, SETTINGS, evaluator=evaluator, label="made-up fields")


def test_a_model_may_be_guided_by_null_cond_and_normalised_by_arrays(clips):
    settings = replace(SETTINGS, replications=1, compare_schedules=False)
    two_calls = MODELS["latent"]
    models = {"two": two_calls, "one": replace(two_calls, uncond=None, null_cond=(0.0,))}
    clips = replace(clips, mean=np.zeros(FEATURES), std=np.ones(FEATURES))
    two, one = motion.run_study(models, clips, settings)["models"].values()
    assert list(one["guidance"]) == ["1.0", "2.0"]
    assert one["guidance"] == two["guidance"]


def test_a_hyperbolic_model_is_measured_along_the_hyperboloid(clips):
    goal = lorentzflow.expmap0(torch.ones(5), 0.5)
    model = motion.FlowModel(
        lambda z, t, _: lorentzflow.logmap(z, goal, 0.5),
        (FRAMES // 2, 6),
        decoder=lambda z: decoder(lorentzflow.logmap0(z, 0.5)),
        stride=2,
        curv=0.5,
    )
    found = motion.run_study({"curved": model}, clips, SETTINGS)["models"]["curved"]
    assert found["geometry"]["Z"]["max"]["mean"] == pytest.approx(1, abs=1e-5)
    assert found["geometry"]["X"]["min"]["mean"] > 1.001
    with pytest.raises(ValueError, match="curv needs a decoder"):
        replace(model, decoder=None)


def test_the_study_follows_the_protocol(clips, results):
    """The second replication again, by hand, with every state kept."""
    chosen = np.sort(np.random.default_rng(0).permutation(COUNT)[:32])
    assert results["clips"] == chosen.tolist()
    seeds = [(20, 100_000), (12, 100_020)]
    noise = torch.cat(
        [torch.randn(n, 4, 5, generator=torch.Generator().manual_seed(s)) for n, s in seeds]
    )
    options = {"guidance": 2.0, "uncond": uncond, "cond": (clips.cond[0][chosen],), "record": True}
    paths = [flow.sample(field, noise, steps=n, **options).trajectory for n in (8, 4)]
    many, few = (
        torch.stack([motion.recover_from_ric(decoder(z), JOINTS) for z in path]) for path in paths
    )
    lengths = clips.lengths[chosen]
    degradation = motion.mpjpe(few[-1], many[-1], lengths)
    turn = flow.path_stats(paths[0], (lengths + 1) // 2).max_turn
    ratio = flow.path_stats(many, lengths, norm="rms").arc_to_chord

    model = results["models"]["latent"]
    for figure, wanted in [
        (model["schedules"]["linear"]["4"]["degradation"], degradation.mean()),
        (model["spearman"]["max_turn Z"]["4"], scipy.stats.spearmanr(turn, degradation).statistic),
        (model["geometry"]["Q"]["sd"], ratio.std()),
    ]:
        assert figure["values"][1] == pytest.approx(float(wanted), rel=1e-4)


def test_the_study_finds_a_planted_predictor(results):
    latent, direct = results["models"].values()
    assert latent["spearman"]["max_accel Z"]["1"]["mean"] > 0.9
    assert direct["spearman"]["max_accel X"]["1"]["mean"] > 0.9
    assert list(latent["gain_partial"]) == ["gain end", "gain mean", "gain max", "gain midpoint"]
    assert list(latent["schedules"]) == [*flow.SCHEDULES, "arc Z", "arc Q"]
    bends = [at["max_turn"]["mean"] for at in latent["guidance"].values()]
    assert list(latent["guidance"]) == ["1.0", "2.0"]
    assert bends[0] < bends[1]


def test_a_student_is_studied_only_at_guidance_one(results):
    assert list(results["models"]["direct"]["guidance"]) == ["1.0"]


def test_the_report_has_strict_json_tables_and_figures(results, tmp_path):
    text = motion.write_report(results, tmp_path / "new").read_text(encoding="utf-8")
    saved = (tmp_path / "new" / "study.json").read_text(encoding="utf-8")
    assert json.loads(saved, parse_constant=pytest.fail) == results
    figure = results["models"]["latent"]["schedules"]["cosine"]["4"]["fid"]
    assert f"{figure['mean']:.3f} ± {figure['half_width']:.3f}" in text
    assert "made-up fields" in text
    for name in ("dispersion", "predictors", "schedules", "guidance"):
        assert f"({name}.png)" in text
        assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_one_replication_with_no_evaluator_and_equal_lengths(clips, tmp_path):
    settings = replace(SETTINGS, replications=1, compare_schedules=False, exact_gain=True)
    same = replace(clips, lengths=torch.full((COUNT,), FRAMES))
    found = motion.run_study({"latent": MODELS["latent"]}, same, settings)
    text = motion.write_report(found, tmp_path).read_text(encoding="utf-8")
    assert "| latent | length | n/a | n/a |" in text
    assert "FID" not in text


def test_bad_studies_are_refused(clips):
    broken = motion.FlowModel(lambda z, t, _: z * math.nan, (FRAMES, FEATURES))
    with pytest.raises(ValueError, match="broken has samples that are not finite"):
        motion.run_study({"broken": broken}, clips, SETTINGS)
    with pytest.raises(ValueError, match=r"needs clips\.features"):
        motion.run_study(MODELS, replace(clips, features=None), evaluator=MeanPose(None))
    with pytest.raises(ValueError, match=r"cond\[0\] must have one entry for each of the 40"):
        replace(clips, cond=(torch.zeros(3),))
    with pytest.raises(ValueError, match=r"budgets must be .* got \(50,\)"):
        motion.StudySettings(budgets=(50,))


def test_partial_spearman_is_the_correlation_of_residual_ranks():
    control, a, b = torch.randn(3, 60).cumsum(0)
    ranks = [scipy.stats.rankdata(x) for x in (a, b, control)]
    left = [r - np.polyval(np.polyfit(ranks[2], r, 1), ranks[2]) for r in ranks[:2]]
    assert correlation.partial_spearman(a, b, control) == pytest.approx(np.corrcoef(*left)[0, 1])
    assert math.isnan(correlation.partial_spearman(a, b, b))


def test_the_interval_uses_students_t():
    found = correlation.t_interval([1.0, 2.0, 3.0, 4.0, 5.0])
    assert (found["mean"], found["half_width"]) == pytest.approx((3, 2.776445 * 0.5**0.5))


def test_fid_matches_the_matrix_root_and_survives_few_clips():
    a, b = torch.randn(50, 6).double(), (torch.randn(70, 6) @ torch.randn(6, 6)).double() + 1
    one, two = a.T.cov().numpy(), b.T.cov().numpy()
    spread = np.trace(one + two - 2 * scipy.linalg.sqrtm(one @ two).real)
    assert motion.fid(a, b) == pytest.approx(float((a.mean(0) - b.mean(0)).square().sum()) + spread)
    few = torch.randn(5, 100).double()
    assert motion.fid(few, few + 0.5) == pytest.approx(25)


def test_r_precision_ranks_within_pools():
    texts = torch.arange(9.0)[:, None]
    motions = torch.tensor([0, 3, 2, math.nan, 4, 5, 6, 0, 99])[:, None]
    found = [motion.r_precision(motions, texts, top=top, pool=4) for top in (1, 3)]
    assert found == [5 / 8, 6 / 8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_r_precision_is_chance_when_captions_embed_alike(real_backend, dtype):
    motions = real_backend.put(torch.randn(64, 16).to(dtype))
    assert motion.r_precision(motions, motions[:1].expand(64, -1)) == 3 / 32
    assert motion.r_precision(motions, motions.float()) == 1
    fours = motions[:16].repeat_interleave(4, 0)
    assert motion.r_precision(fours, fours) == 3 / 4


def reusing(function):
    buffers = {}

    def call(*arguments):
        result = function(*arguments)
        return buffers.setdefault(result.shape, torch.empty_like(result)).copy_(result)

    return call


def test_the_study_is_the_same_when_every_model_reuses_its_buffer(clips):
    settings = replace(SETTINGS, replications=1, batch_size=16, compare_schedules=False)

    def study(wrap):
        model = replace(MODELS["latent"], field=wrap(field), decoder=wrap(decoder))
        evaluator, plain = MeanPose(clips.features), MeanPose(clips.features)
        evaluator.embed_motion = wrap(plain.embed_motion)
        evaluator.embed_text = wrap(plain.embed_text)
        return motion.run_study({"latent": model}, clips, settings, evaluator=evaluator)

    assert study(reusing) == study(lambda function: function)


def test_the_gain_of_a_half_decoder_is_not_rounding_noise(clips):
    head = torch.nn.Linear(FEATURES // 2, FEATURES).bfloat16()

    def gain(head, exact):
        model = replace(MODELS["latent"], decoder=lambda z: head(z.repeat_interleave(2, 1)) / 8)
        settings = replace(SETTINGS, exact_gain=exact)
        batch = Batch(model, clips, settings, torch.arange(8), settings.generator(0, 0))
        with torch.no_grad():
            return batch.reference(1.0, True).gains[0]

    half = gain(head, False)
    torch.testing.assert_close(half, gain(head.float(), True), rtol=0.02, atol=0)


def test_the_ops_need_torch_alone_and_the_study_names_its_extra():
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['numpy', 'scipy', 'matplotlib', 'transformers']))\n"
        "import torch\n"
        "from lorentzflow import motion\n"
        "print(motion.recover_from_ric(torch.zeros(2, 263), 22).shape)\n"
        "motion.run_study({}, None)"
    )
    root = Path(lorentzflow.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "[2, 22, 3]" in done.stdout
    assert "lorentzflow[motion]" in done.stderr.splitlines()[-1]
