"""The NumPy distributions beside RLlib's own."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for snapshots", allow_module_level=True)

import torch
import tree
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiDistribution, TorchSquashedGaussian
from ray.rllib.core.models.catalog import Catalog
from scipy import stats

from safe_external_env.policies.distributions import epsilon_greedy
from safe_external_env.rllib.export.forward import best_action, numpy_distribution
from testkit.policies import COMMANDS, TORQUE

DRAWS = 20_000
CASES = [(spaces.Discrete(4), None), (TORQUE, None), (COMMANDS, None), (TORQUE, TorchSquashedGaussian)]


def both(space, distribution):
    distribution = distribution or Catalog._get_dist_cls_from_action_space(space, framework="torch")
    return numpy_distribution(distribution, space), distribution


@pytest.mark.parametrize(("space", "distribution"), CASES)
def test_draws_have_the_distribution_of_rllibs(space, distribution):
    (draw, distribution), random = both(space, distribution), np.random.default_rng(0)
    inputs = np.tile(random.normal(0, 0.7, draw.width).astype(np.float32), (DRAWS, 1))
    torch.manual_seed(0)
    real = [leaf.numpy() for leaf in tree.flatten(distribution.from_logits(torch.from_numpy(inputs)).sample())]
    ours, real = (np.column_stack(leaves) for leaves in (draw.sample(inputs, random), real))
    for pair in zip([*ours.T, ours.sum(1)], [*real.T, real.sum(1)]):  # The sum would show a correlation.
        assert stats.ks_2samp(*pair).pvalue > 1e-3


@pytest.mark.parametrize(("space", "distribution"), CASES)
def test_log_probabilities_are_rllibs(space, distribution):
    (draw, distribution), random = both(space, distribution), np.random.default_rng(0)
    inputs = random.normal(0, 1, (DRAWS, draw.width)).astype(np.float32)
    actions = draw.sample(inputs, random)
    if not draw.has_rllibs_logp:
        inside = (np.abs(actions[0]) < 0.9).all(axis=1)
        inputs, actions = inputs[inside], [actions[0][inside]]
    real = distribution.from_logits(torch.from_numpy(inputs))
    nested = tree.unflatten_as(real.sample(), list(map(torch.from_numpy, actions)))
    np.testing.assert_allclose(draw.logp(inputs, actions), real.logp(nested), rtol=1e-5, atol=1e-4)


def test_a_squashed_best_action_is_the_median_draw_whatever_the_bounds_and_nesting():
    torch.manual_seed(0)
    inputs = torch.tensor([[1.5, -1.0]]).expand(DRAWS, 2)
    plain, wide = (TorchSquashedGaussian.from_logits(inputs, *bounds) for bounds in ((-1, 1), (0, 4)))
    nested = TorchMultiDistribution({"plain": plain, "wide": (wide,)})
    for best, drawn in zip(tree.flatten(best_action(nested)), tree.flatten(nested.sample())):
        assert best[0].item() == pytest.approx(drawn.median().item(), abs=0.01)


def test_dqn_tries_each_unmasked_action_equally_often():
    values = np.tile(np.float32([0.5, -np.inf, 2, 0, -1]), (DRAWS, 1))
    shares = np.bincount(epsilon_greedy(values, 0.3, np.random.default_rng(0))) / DRAWS
    np.testing.assert_allclose(shares, [0.1, 0, 0.8, 0, 0.1], atol=0.01)
    assert shares[1] == shares[3] == 0
