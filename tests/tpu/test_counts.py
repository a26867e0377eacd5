"""Holds the TPU compiler's cycle estimates to those in docs/performance.md."""

import pytest

from tests.counting import example_cost, row_cost

pytestmark = [pytest.mark.tpu, pytest.mark.usefixtures("tpu", "default_promotion")]


@pytest.mark.parametrize(
    ("module", "name", "low", "high"),
    [
        ("collection", "CartPole-v1, 1024 envs x 128", 3.0e6, 3.6e6),
        ("ppo", "1024 envs x 64", 5e6, 6.45e6),
    ],
)
def test_cycles(module, name, low, high):
    """Far fewer would mean that the counter has lost a loop's length."""
    assert low <= row_cost("v5e", module, name).cycles <= high


def test_the_ppo_example():
    assert 5e6 <= example_cost("v5e", "ppo").cycles <= 6.8e6
