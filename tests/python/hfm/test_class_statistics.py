import numpy as np
import pytest
import torch
from sklearn.covariance import ledoit_wolf

from lorentzflow.hfm.class_statistics import class_means, fit_whitening, whiten


@pytest.mark.parametrize(("rows", "width"), [(200, 12), (30, 90)])
def test_whitening_is_the_inverse_root_of_the_shrunk_covariance(rows, width):
    target = torch.arange(rows) % 5
    x = torch.randn(rows, width).double() * torch.logspace(0, -2, width) + target[:, None]
    residuals = (x - class_means(x, target)[target]).numpy()
    share = ledoit_wolf(residuals, assume_centered=True)[1] ** 0.25
    sample = residuals.T @ residuals
    shrunk = (1 - share) * sample * width / sample.trace() + share * np.eye(width)

    factor = fit_whitening(x, target)
    assert factor.shape == (min(rows, width), width)
    root = whiten(torch.eye(width).double(), factor).numpy()
    np.testing.assert_allclose(root @ shrunk @ root / share, np.eye(width), atol=1e-4)


@pytest.mark.parametrize("copies", [1, 3])
def test_classes_with_no_spread_are_not_whitened(copies):
    assert (
        fit_whitening(torch.randn(4, 9).double().repeat(copies, 1), torch.arange(4).repeat(copies))
        is None
    )


def test_a_direction_that_never_varies_gets_a_bounded_weight():
    x = torch.zeros(40, 3).double()
    x[:, 0] = torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(10)
    gains = whiten(torch.eye(3).double(), fit_whitening(x, torch.arange(40) % 2)).diagonal()
    assert 1 < gains.max() / gains.min() < 10
