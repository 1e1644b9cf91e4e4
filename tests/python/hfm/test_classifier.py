import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.multiprocessing.reductions import StorageWeakRef

import lorentzflow as lf
from benchmarks import hfm_ablation
from lorentzflow.hfm import HFMClassifier
from lorentzflow.hfm.evaluation import entanglement_rate, few_shot_split

SMALL = {"width": 16, "blocks": 1, "batch_size": 16, "alignment_updates": 5, "flow_updates": 10}
Y = np.tile([2, 0, 1], 8)
X = np.eye(3, 6)[Y] + 0.1 * np.random.default_rng(0).normal(size=(24, 6))


def small(**options):
    return HFMClassifier(**{**SMALL, "device": "cpu", **options})


@pytest.fixture
def fitted():
    return small().fit(X, Y)


def test_it_trains_on_every_back_end(backend):
    options = {"flow_updates": 2, "alignment_updates": 2, "steps": 3, "device": backend.device}
    model = small(**options).fit(backend.put(torch.tensor(X)), backend.put(torch.tensor(Y)))
    assert model.score(X, Y) == 1
    assert model.curv_ != 1
    assert lf.dist0(model.prototypes_, model.curv_).max() < model.model_.image_scale().cpu()


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
@pytest.mark.parametrize("supervision", ["state", "velocity"])
def test_the_flow_separates_what_prototypes_cannot(geometry, supervision):
    # The first class has a second cluster, which lies beside the second class's mean.
    angles = np.tile([0.0, 0.0, 0.0, 2.9, 2.1, 2.1, 4.2, 4.2], 4)
    x, y = np.stack([np.cos(angles), np.sin(angles)], 1), np.tile([0, 0, 0, 0, 1, 1, 2, 2], 4)
    options = {"geometry": geometry, "supervision": supervision, "jitter": 0.05, "stopping": False}
    assert small(flow=False, **options).fit(x, y).score(x, y) < 0.9
    model = small(flow_updates=300, batch_size=64, width=32, learning_rate=1e-2, **options)
    ends = model.fit(x, y).trajectories(x)[-1]
    assert model.model_.space().nearest(ends, model.prototypes_, 1)[:, 0].tolist() == y.tolist()
    if supervision == "state":  # a straight path lingers by the wrong prototype, and scores sum
        assert model.score(x, y) == 1


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
def test_scores_sum_the_distances_along_the_recorded_path(geometry):
    model = small(geometry=geometry, flow_updates=60, stop_factor=0.4).fit(X, Y)
    moved, paths = model.transport(X), model.trajectories(X)
    assert len(paths) == 11
    assert 0 < moved.steps.min() <= moved.steps.max() < 10
    if geometry == "hyperbolic":
        distances = lf.pairwise_dist(paths, model.prototypes_, model.curv_).numpy()
    else:
        distances = torch.cdist(paths, model.prototypes_).numpy()
    visited = np.arange(11)[:, None] <= moved.steps
    np.testing.assert_allclose(moved.scores, (distances * visited[..., None]).sum(0), rtol=1e-4)
    assert (model.set_params(stopping=False).transport(X).steps == 10).all()


def test_without_alignment_nothing_is_placed():
    model = small(alignment=False, stopping=False, curv=0.5).fit(X, Y)
    assert model.curv_ == pytest.approx(0.5)
    torch.testing.assert_close(lf.dist0(model.prototypes_, 0.5), torch.ones(3))


@pytest.mark.parametrize(
    "names",
    [
        np.array(["b", "é", "a"]),
        np.array([b"x", b"\xff", b"z"]),
        np.array([b"x", b"\xff", b"z"], dtype=object),
        np.array([-100, 2**40, -1]),
        np.array([0.5, 0.1, 2], dtype=np.float32),
        np.array([1, "1", 2.5], dtype=object),
        np.array([True, False, False]),
        np.array(["2020-01", "2021-01", "2019-05"], dtype="datetime64[M]"),
    ],
    ids=lambda names: str(names.dtype),
)
def test_any_labels_come_back_and_survive_saving(names, tmp_path):
    model = small().fit(X, names[Y])
    model.save(tmp_path / "model")
    loaded = HFMClassifier.load(tmp_path / "model", device="cpu")
    assert loaded.predict(X).dtype == names.dtype
    assert loaded.predict(X).tolist() == names[Y].tolist()
    assert loaded.score(X, names[Y]) == 1
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: x.astype(">f8"),
        lambda x: x * 1e30,
        lambda x: x * 1e-30,
        lambda x: x + 1e8,
    ],
)
def test_the_container_scale_and_offset_of_features_do_not_matter(fitted, convert):
    scores = small().fit(convert(X), Y).decision_function(convert(X))
    np.testing.assert_allclose(scores, fitted.decision_function(X), atol=1e-3)


def test_fit_works_inside_an_encoders_modes(fitted):
    with torch.inference_mode(), torch.autocast("cpu"):
        scores = small().fit(torch.tensor(X), Y).decision_function(X)
    np.testing.assert_array_equal(scores, fitted.decision_function(X))
    assert fitted.score(torch.tensor(X).bfloat16(), Y) == 1


def test_the_seed_decides_and_the_callers_generator_is_untouched(fitted):
    before = torch.get_rng_state()
    same, other = (small(random_state=seed).fit(X, Y).decision_function(X) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(same, fitted.decision_function(X))
    assert not np.array_equal(other, same)


def test_given_prototypes_are_used_in_label_order():
    prototypes = np.eye(3, 6)[[1, 2, 0]] + 5  # wrong on purpose, and offset as text features are
    untrained = small(alignment=False, flow=False, blend=False)
    for given in (prototypes, {k: torch.tensor(prototypes[k]) for k in (2, 0, 1)}):
        np.testing.assert_array_equal(untrained.fit(X, Y, given).predict(X), (Y - 1) % 3)


def test_it_works_with_scikit_learns_tools(fitted):
    search = GridSearchCV(
        make_pipeline(StandardScaler(), small()), {"hfmclassifier__flow": [True, False]}, cv=2
    )
    assert search.fit(X[:, :3], Y).best_score_ == 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), Y)
    assert fitted.score(X[:2], [2, 1], sample_weight=[3, 1]) == 0.75
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    assert ((small().fit(X, Y == 2).decision_function(X) > 0) == (Y == 2)).all()


def test_many_rows_are_predicted_in_parts(fitted):
    np.testing.assert_array_equal(fitted.predict(np.tile(X, (200, 1))), np.tile(Y, 200))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.where(np.arange(24)[:, None] == 7, np.nan, X), Y), "NaN or infinity in rows 7$"),
        ((X[:, 0], Y), r"shape \(rows, width\), got \(24,\)"),
        ((X.astype(complex), Y), "real numbers"),
        ((np.ones_like(X), Y), "the same in every row"),
        ((X, Y[:5]), r"labels must have shape \(24,\)"),
        ((X, np.eye(3)[Y]), r"got \(24, 3\)"),
        ((X, np.where(Y == 1, np.nan, Y)), "missing .* rows 2, 5"),
        ((X, ["cat"] * 24), "only one class, 'cat'"),
        ((X[:0], Y[:0]), "no rows"),
        ((X, Y, np.eye(3, 5)), "prototypes have width 5, but .* width 6"),
        ((X, Y, np.eye(4, 6)), "4 rows, but there are 3 classes"),
        ((X, Y, np.ones((3, 6))), "prototypes are all equal"),
        ((X, Y, {0: X[0], 1: X[1]}), "lack the classes 2"),
        ((X, Y, dict(enumerate(X[:4]))), "no training rows: 3"),
    ],
)
def test_bad_data_is_named_and_leaves_the_model_as_it_was(fitted, arguments, message):
    with pytest.raises(ValueError, match=message):
        fitted.fit(*arguments)
    assert fitted.score(X, Y) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("geometry", "flat"),
        ("flow", "no"),
        ("steps", 0),
        ("blocks", 1.5),
        ("curv", -1),
        ("stop_factor", "wide"),
        ("jitter", float("nan")),
        ("device", "gpu"),
        ("device", "cuda:99"),
        ("random_state", -1),
        ("learning_rate", 1e6),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        small(**{name: value}).fit(X, Y)


def test_bad_queries_are_named(fitted):
    with pytest.raises(ValueError, match="X has 5 features, but HFMClassifier is expecting 6"):
        fitted.predict(X[:, :5])
    with pytest.raises(ValueError, match=r"none of the labels \('2', '0', '1'\)"):
        fitted.score(X, Y.astype(str))


def test_one_row_as_a_vector_is_told_how_to_reshape(fitted):
    with pytest.raises(ValueError, match=r"got \(6,\).*reshape\(1, -1\)"):
        fitted.predict(X[0])


def test_a_regression_target_is_refused():
    with pytest.raises(ValueError, match="continuous: 24 rows have 24 values"):
        small(flow=False).fit(X, X[:, 0])


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
def test_entanglement_counts_paths_whose_neighbour_is_of_another_class(geometry):
    model = small(geometry=geometry).fit(X, Y)
    pairs = np.repeat(X[:3], 2, axis=0)
    assert entanglement_rate(model, pairs, [0, 0, 1, 1, 2, 2]) == 0
    assert entanglement_rate(model, pairs, [0, 0, 1, 1, 2, 0]) == pytest.approx(1 / 3)


def test_a_split_has_the_shots_asked_for():
    train, test = few_shot_split(Y, 3, seed=0)
    assert np.bincount(Y[train]).tolist() == [3, 3, 3]
    assert sorted([*train, *test]) == list(range(24))
    with pytest.raises(ValueError, match="class 0 has 8 rows"):
        few_shot_split(Y, 8, seed=0)


def test_the_ablation_reports_every_method(monkeypatch):
    monkeypatch.setattr(hfm_ablation, "HFMClassifier", small)
    data = hfm_ablation.Data(X, Y, prototypes=np.eye(3, 6))
    results = [r for seed in (0, 1) for r in hfm_ablation.run_split(data, "toy", 2, seed)]
    assert hfm_ablation.table(results).count("| 100.0 |") == 3 + len(hfm_ablation.VARIANTS)
    assert hfm_ablation.interval([0.1, 0.2, 0.3]) == "+20.0 ± 24.8"


@pytest.mark.parametrize(("classes", "default", "paper"), [(3, 0.23856, 0.23856), (100, 0.5, 1)])
def test_the_stopping_radius_is_the_papers_up_to_half_the_diameter(classes, default, paper):
    model = small().fit(np.eye(classes), np.arange(classes))
    diameter = lf.diameter(model.prototypes_, model.curv_)
    for option, factor in [(None, default), ("paper", paper), (1.5, 1.5)]:
        model.set_params(stop_factor=option).predict(np.eye(classes))
        radius = model.model_.stop_radius(model.model_.layout())
        assert float(radius / diameter) == pytest.approx(factor, rel=1e-4)


def test_rows_move_among_a_hundred_classes():
    model = small().fit(np.eye(100), np.arange(100))
    assert model.transport(np.eye(100)).steps.min() > 0
    assert not model.set_params(stop_factor="paper").transport(np.eye(100)).steps.any()


@pytest.mark.parametrize("method", ["predict", "score"])
def test_predictions_do_not_hold_every_rows_scores(fitted, monkeypatch, method):
    rollout, scores, held = fitted.model_.rollout, [], []

    def watched(*arguments):
        result = rollout(*arguments)
        scores.append(StorageWeakRef(result.scores.untyped_storage()))
        held.append(sum(not storage.expired() for storage in scores))
        return result

    monkeypatch.setattr(fitted.model_, "rollout", watched)
    data = np.tile(X, (1000, 1)), np.tile(Y, 1000)
    getattr(fitted, method)(*data[: 1 + (method == "score")])
    assert len(held) == 6
    assert max(held) <= 2


@pytest.mark.filterwarnings("error")
def test_without_stopping_rows_that_start_on_their_prototype_raise_no_warning():
    model = small(alignment=False, stopping=False).fit(X[:3], Y[:3])
    assert model.score(X[:3], Y[:3]) == 1
