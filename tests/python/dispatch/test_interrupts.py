"""Ctrl-C ends a long pair op."""

import signal

import pytest
import torch

import lorentzflow as lf
from forking import in_forked_child
from samples import points


def interrupt(name):
    """Uninterrupted, each of these would take hours."""
    x = points(1 << 21, 2).requires_grad_()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(KeyboardInterrupt):
        lf.diameter(x) if name == "diameter" else lf.info_nce(x, x, temperature=0.1)
    torch.testing.assert_close(lf.pairwise_dist(x[:2], x[:2]).diagonal(), torch.zeros(2))


@pytest.mark.parametrize("name", ["diameter", "info_nce"])
def test_a_long_call_can_be_interrupted(name):
    in_forked_child(interrupt, name)
