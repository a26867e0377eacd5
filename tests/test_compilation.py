"""A CPU's compile time follows the number of kernels, and of programs."""

import jax
import numpy as np
import pytest

from jaxroll import monitor, normalizer, reward_scaler, rollout, stats
from tests.support import at, random_steps


def record(steps):
    mon = jax.eval_shape(lambda: monitor.init(num_envs=steps.reward.shape[1]))

    def program(mon, steps):
        mon = monitor.extend(mon, steps)
        return mon, monitor.summary(mon)

    return program, mon, steps.replace(step_id=np.zeros(steps.reward.shape, np.uint32))


def shuffle(steps):
    def program(steps, key):
        buf = rollout.with_targets(rollout.from_steps(steps), target=steps.reward)
        return rollout.minibatches(buf, key, num_minibatches=2).target

    return program, steps, jax.random.key(0)


def standardize(steps):
    return stats.standardize, steps.reward


@pytest.mark.parametrize(
    ("build", "shape", "most"),
    [
        (record, (128, 4), 50),
        (record, (128, 64), 58),
        (shuffle, (32, 32), 8),
        (standardize, (128, 4), 8),
    ],
)
def test_kernels(build, shape, most):
    program, *args = build(random_steps(0, shape))
    assert jax.jit(program).lower(*args).compile().as_text().count(" fusion(") <= most


@pytest.mark.parametrize(
    "init",
    [
        lambda one: monitor.init(num_envs=37, example=one, per_env=3, reduce="max"),
        lambda one: rollout.init(one, num_steps=5, num_envs=37),
        lambda one: normalizer.init({"a": np.zeros(37), "b": np.zeros(41)}),
        lambda one: reward_scaler.init(num_envs=37),
    ],
)
def test_an_init_compiles_one_program_once(init, caplog):
    one = jax.device_get(at(random_steps(0, (1, 1)), 0, 0)).replace(info={"cost": 0.0})
    with jax.log_compiles():
        init(one)
        init(one)
    assert caplog.text.count("Finished XLA compilation") == 1
