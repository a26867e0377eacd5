"""Environments on the host whose every step is known, and a Python model of them."""

import functools
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxroll import Transition, envs


class Clock(gymnasium.Env):
    """Sees `[length, episode, time, noise]`. Episodes terminate and are truncated in turn."""

    observation_space = spaces.Box(0, np.inf, (4,), np.float32)
    action_space = spaces.Discrete(100)

    def __init__(self, length, on_step=None):
        self.length, self.on_step, self.steps, self.threads = length, on_step, 0, set()

    def observe(self):
        self.threads.add(threading.current_thread())
        return np.array([self.length, self.episode, self.time, self.np_random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = 0 if seed is not None else getattr(self, "episode", 0) + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.on_step:
            self.on_step(self)
        over, odd = self.time == self.length, self.episode % 2 == 1
        return self.observe(), float(action), over and not odd, over and odd, {"time": self.time}


def vector(*lengths, on_step=None):
    makers = [functools.partial(Clock, length, on_step) for length in lengths]
    return gymnasium.vector.SyncVectorEnv(makers)


def clocks(*lengths, on_step=None, **options):
    return envs.from_gymnasium(vector(*lengths, on_step=on_step), **options)


def obey(params, obs, key, *carry):
    """Takes the action `params`. Its carry counts the steps of the episode."""
    action = jnp.full(len(obs), params, jnp.int32)
    extras = {"draw": jax.random.uniform(key, action.shape), "carry": carry}
    return action, extras, *(x + 1 for x in carry)


def assert_exact(steps, lengths, actions):
    """Compares steps from the start with the model. `actions` has one for each time step."""
    episode, time = np.divmod(np.arange(len(actions))[:, None], lengths)
    obs, over = np.stack(np.broadcast_arrays(lengths, episode, time), -1), time + 1 == lengths
    action = np.broadcast_to(np.array(actions)[:, None], time.shape)
    flags = over & (episode % 2 == 0), over & (episode % 2 == 1)
    expected = Transition(obs, action, action, *flags, obs + np.array([0, 0, 1]))
    steps = jax.device_get(steps)
    for carry in steps.extras["carry"]:
        np.testing.assert_array_equal(carry, time)
    known = steps.replace(obs=steps.obs[..., :3], next_obs=steps.next_obs[..., :3])
    assert steps.step_id is None or (np.diff(steps.step_id, axis=0) == 1).all()
    known = known.replace(extras=None, info=None, step_id=None)
    jax.tree.map(np.testing.assert_array_equal, known, expected)


def join(parts):
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxroll")]
