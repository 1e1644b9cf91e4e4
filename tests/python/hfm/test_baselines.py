import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from lorentzflow.hfm.baselines import linear_probe, nearest_class_mean, zero_shot


def test_zero_shot_goes_by_angle_and_not_by_length():
    prototypes = [[100, 0], [0.01, 0.01]]
    assert zero_shot(prototypes, [[1, 0.9], [1, 0.1]]).tolist() == [1, 0]


def test_class_means_go_by_distance_whatever_the_classes_sizes():
    features, labels = [[0], [2], [1], [10]], ["low", "low", "low", "high"]
    assert nearest_class_mean(features, labels, [[5.4], [5.6]]).tolist() == ["low", "high"]


@pytest.mark.parametrize("classes", [2, 10])
def test_the_probe_is_logistic_regression_on_centred_unit_features(classes):
    features, labels = load_digits(n_class=classes, return_X_y=True)
    steps = StandardScaler(with_std=False), Normalizer(), LogisticRegression(C=100, max_iter=1000)
    expected = make_pipeline(*steps).fit(features[:100], labels[:100]).predict(features)
    for scale, shift in [(1, 0), (1e-30, 0), (1, 1e9)]:
        moved = scale * features + shift
        assert np.mean(linear_probe(moved[:100], labels[:100], moved) == expected) > 0.998


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("baseline", [nearest_class_mean, linear_probe])
def test_one_shot_tensors_with_fractional_labels_and_many_queries(baseline):
    features, labels = torch.eye(30, dtype=torch.bfloat16), np.arange(30)[::-1] / 4
    predicted = baseline(features, labels, features.repeat(150, 1))
    assert predicted.tolist() == 150 * labels.tolist()


@pytest.mark.parametrize("baseline", [nearest_class_mean, linear_probe])
def test_queries_of_another_width_are_refused(baseline):
    with pytest.raises(ValueError, match="queries have width 3"):
        baseline(np.eye(2), [0, 1], np.eye(3))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("caltech101-clip", [0.879, 0.913]), ("glosses-400", [0.629, 0.658, 0.414])],
)
def test_accuracy_on_real_features(real_data, name, expected):
    data = dict(np.load(real_data / f"{name}.npz"))
    split = data["features"], data["labels"], data["test_features"]
    predictions = [nearest_class_mean(*split), linear_probe(*split)]
    if "prototypes" in data:
        predictions.append(zero_shot(data["prototypes"], data["test_features"]))
    accuracies = [np.mean(predicted == data["test_labels"]) for predicted in predictions]
    assert accuracies == pytest.approx(expected, abs=0.003)
