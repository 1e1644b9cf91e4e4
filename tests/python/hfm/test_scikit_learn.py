import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_classifier import small

from lorentzflow.hfm.evaluation import few_shot_split


@parametrize_with_checks([small(), small(geometry="euclidean"), small(flow=False)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_probabilities_are_about_as_confident_as_they_are_right():
    features, labels = load_digits(return_X_y=True)
    train, test = few_shot_split(labels, 8, seed=0)
    model = small(alignment_updates=None, flow_updates=50).fit(features[train], labels[train])
    probabilities = model.predict_proba(features[test])
    np.testing.assert_array_equal(probabilities.argmax(1), model.predict(features[test]))
    assert abs(probabilities.max(1).mean() - model.score(features[test], labels[test])) < 0.1
    assert log_loss(labels[test], probabilities) < 0.5
