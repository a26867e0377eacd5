import jax
import numpy as np
import pytest

from jaxroll import collector, envs
from tests.envs.host.test_gymnasium import KEY, LENGTHS, Mine, counting, remembering


def recurrent(weight, obs, carry):
    return weight * obs[:, 0] + 1000 * carry.astype("float32")


def plain(weight, obs):
    return weight * obs[:, 0]


@pytest.mark.parametrize("critic", [recurrent, plain])
@pytest.mark.parametrize("run_ahead", [False, True])
def test_values_are_of_the_true_successor_and_the_newest_parameters(run_ahead, critic):
    env = envs.from_gymnasium(Mine(counting()) if run_ahead else counting(), run_ahead=run_ahead)
    col = collector.init(env, KEY, num_envs=len(LENGTHS), carry=0)
    with pytest.raises(ValueError, match="critic's value"):  # and no step is lost to it
        collector.collect_with_values(col, env, remembering, lambda *_: 0.0, 0.0, KEY, num_steps=7)
    for weight in (1.0, 2.0):
        col, *rest = collector.collect_with_values(
            col, env, remembering, critic, weight, KEY, num_steps=7
        )
        steps, value, next_value = jax.device_get(rest)
        assert steps.truncated[:-1].any() and list(steps.extras) == ["carry"]
        for got, obs, live in (
            (value, steps.obs, ...),
            (next_value, steps.next_obs, ~steps.terminated),
        ):
            seen = obs[..., 0]
            wanted = weight * seen + (1000 * (seen % 100) if critic is recurrent else 0)
            np.testing.assert_array_equal(got[live], wanted[live])
