"""What the PPO example logs, against NumPy and SciPy."""

import jax
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

from jaxroll import Transition, envs, rollout, sharding
from jaxroll.examples import _experiment, ppo

pytestmark = pytest.mark.usefixtures("default_promotion")
SIZE = 4096


def steps_of(action, log_prob):
    flags = np.zeros(action.shape[:1], bool)
    return Transition(None, action, flags * 0.0, flags, flags, None, {"log_prob": log_prob})


def logged(pi, action, old_log_prob):
    noise = np.random.default_rng(0).normal(size=SIZE)
    batch = rollout.Batch(steps_of(action, old_log_prob), noise, noise, noise, noise < np.inf)
    return jax.jit(ppo.ppo_loss, static_argnums=0)(ppo.Config(), pi, noise, batch)[1]


def test_a_categorical_policy():
    old, new = np.array([0.5, 0.3, 0.2]), np.array([0.55, 0.35, 0.1])
    action = np.repeat([0, 1, 2], [2048, 1229, 819])  # as often as `old` draws them
    found = logged(ppo.Categorical(np.tile(np.log(new), (SIZE, 1))), action, np.log(old)[action])
    assert found["entropy"] == pytest.approx(scipy.stats.entropy(new), rel=1e-4)
    assert found["approx_kl"] == pytest.approx(scipy.stats.entropy(old, new), rel=1e-3)
    assert found["clip_fraction"] == 819 / SIZE


def test_a_gaussian_policy():
    action = np.random.default_rng(1).normal(size=(SIZE, 2))
    old, new = scipy.stats.norm(), scipy.stats.norm(0.1, [1.0, 1.2])
    pi = ppo.Gaussian(np.full((SIZE, 2), 0.1), np.tile(np.log([1.0, 1.2]), (SIZE, 1)))
    found = logged(pi, action, old.logpdf(action).sum(1))
    ratio = (new.pdf(action) / old.pdf(action)).prod(1)
    assert found["entropy"] == pytest.approx(new.entropy().sum(), rel=1e-4)
    assert found["approx_kl"] == pytest.approx(np.mean(ratio - 1 - np.log(ratio)), rel=1e-4)
    assert found["clip_fraction"] == pytest.approx(np.mean(abs(ratio - 1) > 0.2), abs=1 / SIZE)


def test_explained_variance():
    @jax.jit
    def explained(reward, value):
        ended = np.ones(reward.shape, bool)  # so that each target is its reward
        buf = rollout.from_steps(Transition(reward, reward, reward, ended, ~ended, reward))
        buf = rollout.finish(buf, value, value, gamma=0.9, lam=0.9)
        return ppo.diagnostics(buf, {})["explained_variance"]

    reward, noise = np.random.default_rng(2).normal(size=(2, 16, 4))
    value = reward + noise / 2
    assert explained(reward, value) == pytest.approx(
        1 - (reward - value).var() / reward.var(), 1e-5
    )
    assert np.isnan(explained(reward * 0, value.round()))


@pytest.mark.slow
def test_an_update_on_two_devices_logs_the_norm_of_the_whole_gradient(monkeypatch):
    monkeypatch.setattr(ppo, "make_optimizer", lambda _: optax.sgd(1.0))
    config = ppo.Config(num_envs=4, num_steps=16, num_epochs=1, num_minibatches=1, devices=2)
    agent = ppo.build(config, envs.make("CartPole-v1"))
    mesh = _experiment._connect(config)
    key = jax.random.key(0)
    state = sharding.create(agent.init, key, mesh=mesh)
    after, metrics = jax.jit(sharding.data_parallel(agent.update, state, mesh=mesh))(state, key)
    moved = jax.tree.map(np.subtract, after.learner.params, state.learner.params)
    norm = np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(moved)))
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    # The one gradient step sees the policy that collected, which is still close to uniform.
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.01)
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert metrics["clip_fraction"] == 0
    assert metrics["explained_variance"] < 0.5
