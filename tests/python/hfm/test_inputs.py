"""The same data in another form gives the same result, or an error that names the cause."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from test_classifier import X, Y, small

from lorentzflow.hfm import HFMClassifier
from lorentzflow.hfm.evaluation import few_shot_split


class Frame(list):
    """Rows with named columns, as in pandas or Polars."""

    def __init__(self, rows, columns):
        super().__init__(rows)
        self.columns = list(columns)


@pytest.fixture(params=["fitted", "loaded"])
def fit(request, tmp_path):
    def fit(*data):
        model = small().fit(*data)
        if request.param == "fitted":
            return model
        model.save(tmp_path / "model")
        return HFMClassifier.load(tmp_path / "model", device="cpu")

    return fit


def test_the_training_columns_and_unnamed_ones_are_accepted(fit):
    model = fit(Frame(X, "abcdeé"), Y)
    assert model.feature_names_in_.tolist() == list("abcdeé")
    for features in (Frame(X, "abcdeé"), Frame(X, range(6)), X):
        assert model.score(features, Y) == 1
    assert not hasattr(model.fit(X, Y), "feature_names_in_")
    assert model.score(Frame(X, "uvwxyz"), Y) == 1


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ("abcdef", "abcdfe", r"another order \('f', 'e'\) than .* \('e', 'f'\)"),
        ("abcdef", "Fedcba", "new: 'F'; missing: 'f'"),
        ("abcdef", "abcdee", "new: 'e'; missing: 'f'"),
        ("abcdef", "abcde", "new: none; missing: 'f'"),
        (range(6), range(5, -1, -1), "another order"),
        (range(5, -1, -1), range(6), "another order"),
        ([*"abcde", 7], [7, *"abcde"], "another order"),
    ],
)
def test_other_columns_are_refused(fit, trained, given, message):
    with pytest.raises(ValueError, match=message):
        fit(Frame(X, trained), Y).predict(Frame(X[:, : len(given)], given))


def test_the_prototypes_columns_are_checked_too():
    with pytest.raises(ValueError, match="prototypes have their columns in another order"):
        small().fit(Frame(X, "abcdef"), Y, Frame(np.eye(3, 6), "fedcba"))


def test_only_the_direction_of_an_embedding_counts(fit):
    features, labels = load_digits(return_X_y=True)
    train, test = few_shot_split(labels, 16, seed=0)
    model, queries = fit(features[train], labels[train]), features[test]
    assert model.score(queries, labels[test]) > 0.85
    wanted = model.decision_function(queries)
    for scale in (1 / 16, 255, 1e200, 1 / np.linalg.norm(queries, axis=1, keepdims=True)):
        np.testing.assert_allclose(model.decision_function(queries * scale), wanted, atol=1e-4)
    assert np.isfinite(model.decision_function(np.zeros((1, 64)))).all()


def test_embeddings_on_a_large_offset_are_told_apart():
    features = np.tile(X, 3) + 1e8
    assert small().fit(features, Y).score(features, Y) == 1


@pytest.mark.parametrize("noise", [0, 0.5])
def test_lengths_are_kept_where_they_tell_the_classes_apart(fit, noise):
    labels = np.tile([0, 1], 40)
    features = 5 + 5 * labels[:, None] + noise * np.random.default_rng(0).normal(size=(80, 16))
    model = fit(features[:60], labels[:60])
    assert model.score(features[60:], labels[60:]) == 1
    with pytest.raises(ValueError, match="another scale than in fit"):
        model.predict(features / 16)


@pytest.mark.parametrize("scale", [1 / 16, 16])
def test_a_narrow_table_in_other_units_is_refused_unless_it_is_centred(fit, scale):
    with pytest.raises(ValueError, match="another scale than in fit: their median length"):
        fit(X + 3, Y).predict((X + 3) * scale)
    assert fit(X - X.mean(0), Y).score((X - X.mean(0)) * scale, Y) == 1


@pytest.mark.parametrize("width", [1, 2, 16])
def test_a_class_between_two_others_is_found(fit, width):
    labels = np.tile([0, 1, 2], 40)
    features = 5 + 5 * labels[:, None] + 0.3 * np.random.default_rng(0).normal(size=(120, width))
    assert fit(features[:60], labels[:60]).score(features[60:], labels[60:]) == 1


def test_iris_scores_as_a_table_should(fit):
    features, labels = load_iris(return_X_y=True)
    train, test = few_shot_split(labels, 16, seed=0)
    assert fit(features[train], labels[train]).score(features[test], labels[test]) > 0.85


def test_a_wide_table_with_columns_in_different_units_keeps_its_lengths(fit):
    features, labels = load_breast_cancer(return_X_y=True)
    train, test = few_shot_split(labels, 16, seed=0)
    with pytest.raises(ValueError, match="another scale than in fit"):
        fit(features[train], labels[train]).predict(features[test] / 16)


FRACTIONS = np.array([0.1, 0.7, 2.0])
WORDS = np.array(["ant", "bee", "café"])
DAYS = np.array(["2020-01-01", "2021-01-01", "2022-05-01"], dtype="datetime64[D]")


@pytest.mark.parametrize(
    "forms",
    [
        (FRACTIONS, FRACTIONS.astype(np.float32)),
        (FRACTIONS.astype(np.float16), FRACTIONS.astype(np.float32)),
        (FRACTIONS.astype(object), FRACTIONS.astype(">f4")),
        (WORDS, np.char.encode(WORDS, "utf-8")),
        (WORDS.astype(object), np.char.encode(WORDS, "utf-8").astype(object)),
        (DAYS, DAYS.astype("datetime64[ns]")),
    ],
    ids=lambda forms: " and ".join(str(form.dtype) for form in forms),
)
def test_labels_match_themselves_however_they_are_stored(fit, forms):
    for trained, given in (forms, forms[::-1]):
        assert fit(X, trained[Y]).score(X, given[Y]) == 1


@pytest.mark.parametrize(
    ("labels", "keys"),
    [
        (torch.tensor([0.1, 0.7, 2.0]), FRACTIONS.tolist()),
        (FRACTIONS, FRACTIONS.astype(np.float32)),
        (np.char.encode(WORDS, "utf-8"), WORDS.tolist()),
    ],
)
def test_the_prototypes_keys_match_in_the_same_way(labels, keys):
    prototypes = dict(zip(keys, np.eye(3, 6), strict=True))
    assert small(flow=False).fit(X, labels[Y], prototypes).score(X, labels[Y]) == 1


def test_close_labels_stay_apart():
    for names in (np.array([0.1, 0.1 + 1e-12, 2]), np.array([2.0**24 + 1, 7.0**20, 2])):
        model = small().fit(X, names[Y])
        assert model.score(X, names[Y]) == 1
        assert model.score(X, names[Y].astype(np.float32)) == pytest.approx(1 / 3)
