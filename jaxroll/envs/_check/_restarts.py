"""Finding a step that deals with the end of an episode itself, which is the collector's job.

A last observation that looks like a start proves nothing, since the goal may be the start. So this
edits the traced step, to raise a flag in the middle of an episode, and sees what that changes.
It thereby also finds a reset at an end that random actions never reach.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import fragile, trees
from jaxroll.envs import _env, _params
from jaxroll.envs._check import _play, _traces
from jaxroll.envs._env import Env
from jaxroll.envs._suites import _five_values

_NUM_ENVS = 256
_STEPS = 4  # taken before a flag is raised
_NATURAL = -2  # In place of the number of the cause to turn on: leave all as they are,
_NONE = -1  # or turn all off.


def find(env: Env, key: chex.PRNGKey) -> Iterator[str]:
    """Yields the problems of an adapter of the user's functions or gymnax class."""
    dynamics: Any = env._dynamics.without_auto_reset()
    if getattr(dynamics, "bare", False):
        if not dynamics.done_terminates and _terminates_at_limit(env, key):
            yield (
                "step_env reports the time limit as terminated, so no value is bootstrapped there. "
                "Leave the limit out of that flag. If it is part of the task, give from_gymnax "
                "done_terminates=True."
            )
        dynamics = dataclasses.replace(dynamics, done_terminates=True)  # to get its own flag
    if _resets(_env.new(dynamics, env._params), key):
        yield (
            "step starts a new episode when one ends, so the last state is lost, and with it any "
            "observation made after that reset. Return the state and the observation that the "
            "action led to: the collector resets. Of a gymnax environment, call step_env and not "
            "step."
        )


def _terminates_at_limit(env: Env, key: chex.PRNGKey) -> bool:
    name = _five_values.limit_name(env._params)
    if name is None:
        return False
    if trees.structure(_params.replace(env._params, {name: -1})) != trees.structure(env._params):
        return False  # The limit is static, and may be the size of an array.

    def first_step(limit: jax.Array) -> jax.Array:
        limited = _env.new(env._dynamics, _params.replace(env._params, {name: limit}))
        game = _play.Game(limited, key)
        start_keys, keys, action_keys = jax.random.split(key, (3, game.size))
        return game.step(keys, action_keys, *game.reset(start_keys)).terminated.all()

    run = jax.jit(first_step)
    if not any(fragile.used_arguments(run.trace(1).jaxpr.jaxpr, 1)):
        return False
    return bool(run(1) and not run(10**6))


def _resets(env: Env, key: chex.PRNGKey) -> bool:
    def reset(key: chex.PRNGKey) -> Any:
        return _env.reset(env, key, batched=False)

    example = jax.eval_shape(reset, key)
    state_tree, obs_tree = map(trees.structure, example)
    size = state_tree.num_leaves

    def step(key: chex.PRNGKey, action_key: chex.PRNGKey, *leaves: jax.Array) -> Any:
        state = state_tree.unflatten(leaves[:size])
        obs = obs_tree.unflatten(leaves[size:])
        actions = _play.actions(env, action_key[None], trees.repeat(obs, 1))
        out = _env.step(env, key, state, obs, jax.tree.map(lambda x: x[0], actions), batched=False)
        return jax.tree.leaves((out.state, out.next_obs, out.terminated, out.truncated))

    inputs = (key, key, *jax.tree.leaves(example))
    flat = _traces.flat(step, *inputs)
    flags = [_traces.causes(flat, x) for x in flat.jaxpr.outvars[-2:]]
    causes = list(dict.fromkeys(flags[0] + flags[1]))

    def forced(chosen: jax.Array, *xs: jax.Array) -> list[jax.Array]:
        def change(variable: Any, x: jax.Array) -> jax.Array:
            for i, (cause, value) in enumerate(causes):
                if cause is variable:
                    x = jnp.where(chosen == _NATURAL, x, (chosen == i) == value)
            return x

        return _traces.evaluate(flat, xs, {}, change)

    jaxpr = jax.make_jaxpr(forced)(0, *inputs).jaxpr
    obs_places = range(size, len(inputs) - 2)
    reads = fragile.used_arguments(jaxpr, len(jaxpr.invars), obs_places)[3:]
    key_places = [i for i, x in enumerate(inputs[2 : size + 2]) if _may_be_key(x)]
    seen = [i for i in range(size) if reads[i] and i not in key_places]
    # A reset sets each part of the state that the observation comes from, unless it never changes.
    kept = [i for i in seen if flat.jaxpr.outvars[i] is flat.jaxpr.invars[i + 2]]
    seen = [i for i in seen if i not in kept]
    reads_flag = [fragile.used_arguments(jaxpr, len(jaxpr.invars), [i])[0] for i in seen]
    if not seen or not all(reads_flag):
        return False
    keys = jax.random.split(key, (2 * _STEPS + 1, _NUM_ENVS))
    starts = jax.tree.leaves(jax.jit(jax.vmap(reset))(keys[-1]))
    run = jax.jit(jax.vmap(forced, (None, *[0] * len(inputs))))
    restarts = _restarts(run, keys, starts, seen, size, key_places)
    # With one cause of several, it may be a rule of the game, as when a fall leads to the start.
    return any(flag and all(restarts(causes.index(x)) for x in flag) for flag in flags)


def _restarts(
    run: Callable[..., list[jax.Array]],
    keys: jax.Array,
    starts: list[jax.Array],
    seen: list[int],
    state_size: int,
    key_places: list[int],
) -> Callable[[int], bool]:
    """Plays a few steps. Returns a function that tells whether a cause then leads to a start."""
    later = starts
    for t in range(_STEPS):
        *after, terminated, truncated = run(_NATURAL, keys[2 * t], keys[2 * t + 1], *later)
        later = trees.select(terminated | truncated, later, after)
    going_on = run(_NONE, keys[0], keys[1], *later)
    earlier = [later[i] if i in key_places else x for i, x in enumerate(starts)]
    other_keys = [x[::-1] if i in key_places else x for i, x in enumerate(later)]

    def same(xs: list[jax.Array], ys: list[jax.Array], places: Any) -> bool:
        arrays = (i for i in places if not trees.is_key(xs[i]))
        return all(np.allclose(xs[i], ys[i], atol=0, equal_nan=True) for i in arrays)

    def restarts(cause: int) -> bool:
        ended = run(cause, keys[0], keys[1], *later)
        if same(ended, going_on, seen):
            return False
        # Where it leads must depend neither on the episode so far, nor on the action.
        if not same(ended, run(cause, keys[0], keys[3], *earlier), seen):
            return False
        redrawn = run(cause, keys[2], keys[1], *other_keys)
        clock_went_back = any(
            jnp.issubdtype(starts[i].dtype, jnp.integer)
            and np.array_equal(going_on[i], np.asarray(later[i]) + 1)
            and same(ended, starts, [i])
            for i in range(state_size)
        )
        # One fixed point among random starts may be a goal, or an absorbing state.
        return all(
            same(ended, starts, [i])
            or (_within(ended[i], starts[i]) and (clock_went_back or not same(ended, redrawn, [i])))
            for i in seen
        )

    return (lambda _: False) if same(later, starts, seen) else restarts


def _may_be_key(x: Any) -> bool:
    return trees.is_key(x) or (x.dtype == np.uint32 and x.shape[-1:] in ((2,), (4,)))


def _within(x: jax.Array, starts: jax.Array) -> bool:
    """Tells whether nearly all values are in the range that the starts have at the same place."""
    values = np.asarray(x)
    drawn = np.asarray(starts)
    return bool(np.mean((values >= drawn.min(0)) & (values <= drawn.max(0))) > 0.9)
