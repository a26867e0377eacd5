"""Playing with random actions, to find rewards and observations that are not finite."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import jaxprs, trees
from jaxroll._core.trees import PyTree
from jaxroll.envs import _dynamics, _env, _purity, _spaces
from jaxroll.envs._dynamics import Outcome
from jaxroll.envs._env import Env
from jaxroll.envs._stepping import EnvState
from jaxroll.transition import MISMATCH

_NUM_ENVS = 64
_STEPS = (1000, 10_000)  # of the batch: as many as the time limit, within these bounds
_HOST_STEPS = (200, 1000)
_WORK = 10**9  # A costly environment stops after computing about this many array elements,
_FEWEST_STEPS = 32  # but not before these steps.


class Game:
    """A batch of a compiled environment. `reset(keys)` and `step` have a key for each row."""

    def __init__(self, env: Env, key: chex.PRNGKey) -> None:
        self.env = dataclasses.replace(env, _dynamics=env._dynamics.without_auto_reset())
        self.size = _env.fixed_num_envs(env) or _NUM_ENVS
        self.keys = jax.eval_shape(lambda: jax.random.split(key, self.size))
        # The parameters are traced, as the collector traces them. The lambdas are new to JAX's
        # caches, which may hold the user's functions as they were before.
        self.reset = functools.partial(jax.jit(lambda *args: _env.reset(*args)), self.env)
        self._step = functools.partial(jax.jit(lambda *args: _env.step(*args)), self.env)

    def step(self, keys: jax.Array, action_keys: jax.Array, state: PyTree, obs: PyTree) -> Outcome:
        """Takes a step with random actions."""
        return self._step(keys, state, obs, actions(self.env, action_keys, obs))


class _Watch:
    """Finds the first number that is not finite in each leaf of the rewards and observations."""

    def __init__(self, env: Env, size: int) -> None:
        self.time = np.zeros(size, int)
        self._choices = [np.max(x.n) for x in jax.tree.leaves(env.action_space) if hasattr(x, "n")]
        self._found: dict[str, str] = {}
        # A mask for logits holds -inf too. So that counts only in an element that is not
        # otherwise always zero, and not in a leaf that has an entry for each action.
        self._minus_inf: dict[str, tuple[Any, str]] = {}
        self._nonzero: dict[str, Any] = {}

    def start(self, obs: PyTree) -> None:
        self._read("obs", obs, np.zeros_like(self.time))

    def step(self, next_obs: PyTree, reward: Any, done: np.ndarray) -> None:
        self.time += 1
        self._read("obs", next_obs, self.time)
        self._read("reward", reward, self.time)
        self.time[done] = 0

    def problems(self) -> Iterator[str]:
        wrong = {k: x for k, (at, x) in self._minus_inf.items() if (at & self._nonzero[k]).any()}
        for name, event in (wrong | self._found).items():
            yield (
                f"{name} was {event}. Look for a division by zero, the log or root of a negative "
                "number, or an overflow. An episode's last step must be finite too."
            )

    def _read(self, kind: str, tree: PyTree, time: np.ndarray) -> None:
        # What `with_state` observes for a search is a state, whose unused parts may be anything.
        for path, leaf in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, EnvState)):
            if isinstance(leaf, EnvState) or not jax.dtypes.issubdtype(leaf.dtype, jnp.inexact):
                continue
            name = kind + jax.tree_util.keystr(path)
            x = np.asarray(leaf).reshape(len(time), leaf.size // len(time))
            bad = ~np.isfinite(x)
            self._nonzero[name] = self._nonzero.get(name, False) | (~bad & (x != 0)).any(0)
            if name in self._found or not bad.any():
                continue
            low = (x == -np.inf) & (kind == "obs")
            if (bad & ~low).any():
                self._found[name] = _event(x, bad & ~low, time)
            elif not (path and leaf.ndim > 1 and leaf.shape[-1] in self._choices):
                at, event = self._minus_inf.get(name, (False, _event(x, low, time)))
                self._minus_inf[name] = (at | low.any(0), event)


def compiled(game: Game, key: chex.PRNGKey) -> Iterator[str]:
    """Plays a compiled environment, and yields its problems."""

    def as_keys(data: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(data, dtype=key.dtype) if trees.is_key(key) else data

    @jax.jit
    def advance(keys: jax.Array, action_keys: jax.Array, now: PyTree, fresh: PyTree) -> Any:
        out = game.step(as_keys(keys), as_keys(action_keys), *now)
        done = out.terminated | out.truncated
        now = trees.select(done, fresh, (out.state, out.next_obs))
        return now, (out.next_obs, out.reward, done), _dynamics.mismatched(out)

    steps = int(np.clip(np.max(game.env.max_steps or 0), *_STEPS))
    keys = np.asarray(jax.random.key_data(jax.random.split(key, (3, steps, game.size))))
    start = jax.jit(lambda data: game.reset(as_keys(data)))
    now = start(keys[0, 0])
    step_work = 1 + jaxprs.work(advance.trace(keys[1, 0], keys[2, 0], now, now).jaxpr.jaxpr)
    # Episodes share their starts for a while if those cost more than a step.
    period = 1 + jaxprs.work(start.trace(keys[0, 0]).jaxpr.jaxpr) // step_work
    # Half of the rows hold an action for up to 256 steps, to get further than a random walk does.
    rows = np.arange(game.size)
    hold = np.where(rows % 2, 2 ** (rows // 2 % 8 + 1), 1)
    watch = _Watch(game.env, game.size)
    mismatches = False
    for t in range(min(steps, max(_WORK // step_work, _FEWEST_STEPS))):
        if t % period == 0:
            fresh = start(keys[0, t])
            watch.start(fresh[1])
        now, (obs, reward, done), mismatch = advance(
            keys[1, t], keys[2, t // hold, rows], now, fresh
        )
        watch.step(obs, reward, np.asarray(done))
        mismatches |= mismatch is not None and np.any(mismatch).item()
    yield from watch.problems()
    if mismatches:
        yield f"Some {MISMATCH}"


def on_host(env: Env, key: chex.PRNGKey) -> Iterator[str]:
    """Plays an environment on the host, and yields its problems."""
    vector = _env.vector(env)
    seed = int(jax.random.bits(key, (), jnp.uint32)) >> 2
    obs, progress = vector.reset_all(seed)
    generators = _purity.generators()
    again, progress = vector.reset_all(seed)
    # Starts alone may differ by design, as when an environment goes through a list of levels.
    if _purity.generators() != generators and not all(
        map(np.array_equal, jax.tree.leaves(obs), jax.tree.leaves(again))
    ):
        yield (
            "reset draws from np.random or random, so a key does not repeat a run. Call "
            "super().reset(seed=seed), and draw from self.np_random."
        )
    steps = int(np.clip(env.max_steps or 0, *_HOST_STEPS))
    drawn = jax.device_get(actions(env, jax.random.split(key, steps * vector.num_envs), None))
    drawn = jax.tree.map(lambda x: x.reshape(steps, vector.num_envs, *x.shape[1:]), drawn)
    watch = _Watch(env, vector.num_envs)
    watch.start(again)
    for t in range(steps):
        out, real = vector.advance(progress, jax.tree.map(lambda x, t=t: x[t], drawn))
        done = out.terminated | out.truncated
        watch.time[~real] = -1  # A dummy step gives the start.
        watch.step(out.next_obs, np.where(trees.align(real, out.reward.ndim), out.reward, 0), done)
        if done.any():
            watch.start(out.obs)
    yield from watch.problems()


def actions(env: Env, keys: jax.Array, obs: PyTree) -> PyTree:
    """Draws legal actions. Those of an unbounded `Box` are near zero, or near its one bound."""

    def mend(part: Any, drawn: jax.Array) -> jax.Array:
        if not isinstance(part, _spaces.Box) or _spaces.is_bounded(part):
            return drawn
        low = np.asarray(part.low, np.float64)
        high = np.asarray(part.high, np.float64)
        middle = np.clip(0, low, high)
        near = _spaces.Box(np.maximum(low, middle - 1), np.minimum(high, middle + 1), part.shape)
        return jax.vmap(lambda key: _spaces.sample(near, key))(keys)

    return jax.tree.map(mend, env.action_space, _env.random_actions(env, keys, obs))


def _event(x: np.ndarray, bad: np.ndarray, time: np.ndarray) -> str:
    row, column = np.argwhere(bad)[0]
    when = f"at step {time[row]} of an episode of random actions" if time[row] else "after reset"
    return f"{x[row, column]} {when}"
