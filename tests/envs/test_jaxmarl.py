"""Runs the multi-agent recipe of the docs, and checks its numbers."""

import re
from pathlib import Path

import jax
import numpy as np

from tests.envs.support import SUITE_MARKS, assert_same, numpy_rules

pytestmark = SUITE_MARKS


def test_per_agent_rewards_pass_through_the_monitor_and_gae():
    page = (Path(__file__).parents[2] / "docs" / "environments.md").read_text()
    [recipe] = [b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "import jaxmarl" in b]
    names = {}
    with numpy_rules():
        exec(recipe, names)
    steps, value, next_value = jax.device_get([names[n] for n in ("steps", "value", "next_value")])

    assert steps.truncated.all(1).nonzero()[0].tolist() == [24, 49]
    assert (steps.reward[..., 0] != steps.reward[..., 1]).any()
    episode_returns = steps.reward.reshape(2, 25, 4, 3).sum(1)
    assert_same(names["summary"]["return_mean"], episode_returns.mean((0, 1)), tolerance=1e-4)

    delta = (steps.reward + 0.99 * next_value - value).reshape(2, 25, 4, 3)
    weights = np.triu((0.99 * 0.95) ** (np.arange(25) - np.arange(25)[:, None]))
    expected = np.einsum("tu,euna->etna", weights, delta).reshape(50, 4, 3)
    assert_same(names["advantage"], expected, tolerance=1e-4)
