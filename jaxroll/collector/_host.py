"""The collector's loops for environments that run on the host. Only the policy is compiled."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll._core import checks, trees
from jaxroll._core.jit import P, R, jit
from jaxroll._core.trees import PyTree
from jaxroll.collector import _policy
from jaxroll.collector._policy import Policy
from jaxroll.envs import Env, _spaces
from jaxroll.envs._gymnasium import Progress, Vector
from jaxroll.transition import Transition


@dataclasses.dataclass
class _Run:
    """A vector environment with a policy acting in it."""

    vector: Vector
    progress: Progress
    obs: PyTree
    carry: PyTree
    initial_carry: PyTree
    restart: np.ndarray  # [N], whose carry is due to return to the initial one

    def steps(
        self, env: Env, policy: Policy, params: PyTree, key: jax.Array
    ) -> Iterator[tuple[Transition, np.ndarray]]:
        """Yields steps `[N, ...]` of NumPy arrays, and which of their rows are real."""
        while True:
            carries = (self.carry, self.initial_carry, self.restart)
            action, extras, self.carry, key = _act(env, policy, params, self.obs, key, *carries)
            action, extras = jax.tree.map(_to_numpy, (action, extras))
            real = ~self.progress.resetting
            out = self.vector.advance(self.progress, action)
            flags = (out.terminated, out.truncated)
            step = Transition(self.obs, action, out.reward, *flags, out.next_obs, extras, out.info)
            self.obs, self.restart = out.obs, out.terminated | out.truncated | ~real
            yield step, real


def start(
    env: Env, key: jax.Array, carry: PyTree, num_envs: int
) -> tuple[Any, Any, Any, Any, Any, Any]:
    """Resets the environments, and returns the arrays of a Collector."""
    run = _start(env, key, carry, num_envs)
    index = jnp.arange(num_envs, dtype=jnp.uint32)
    obs, ticket = jax.device_put(run.obs), _ticket(run)
    return obs, ticket, run.carry, index, jnp.zeros_like(index), run.initial_carry


def collect(
    col: Any, env: Env, policy: Policy, params: PyTree, key: jax.Array, num_steps: int
) -> tuple[Any, Transition]:
    """`collector.collect`."""
    _require_values(env, key, col, policy, params)
    env._require(col.num_envs)
    vector = cast(Vector, env._dynamics)
    progress, ticket = vector.progress, jax.tree.leaves(col._env_state)[0]
    if progress is None or np.any(np.asarray(ticket) != progress.ticket):
        raise ValueError(
            f"This Collector is out of date: {env.name} runs on the host, and has been stepped or "
            "reset since. Use the Collector that the last collect returned, or call collector.init "
            "again. Evaluation needs a vector environment of its own."
        )
    obs, restart = jax.tree.map(np.asarray, col._obs), np.zeros(col.num_envs, bool)
    run = _Run(vector, progress, obs, col._carry, col._initial_carry, restart)

    rows = list(progress.ahead or ())
    counts = sum((real for _, real in rows), np.zeros(col.num_envs, int))
    source = run.steps(env, policy, params, key)
    while counts.min() < num_steps:
        rows.append(next(source))
        counts += rows[-1][1]
    steps, progress.ahead = _first_real(rows, num_steps)
    progress.move_on()

    carry = run.carry
    if carry is not None:
        carry = _restart_carry(run.restart, run.initial_carry, carry)
    obs, steps = jax.device_put((run.obs, steps))
    return dataclasses.replace(col, _obs=obs, _env_state=_ticket(run), _carry=carry), steps


def example(env: Env, policy: Policy, params: PyTree, carry: PyTree) -> Transition:
    """`collector.example`. The environments are not touched."""
    vector = cast(Vector, env._dynamics)
    obs, reward, info = vector.example()

    def act() -> tuple[PyTree, ...]:
        batch, carries = trees.zeros(obs, (vector.size,)), trees.repeat(carry, vector.size)
        return _policy.act(policy, params, batch, jax.random.key(0), carries, vector.size)[:2]

    action, extras = checks.spec(jax.eval_shape(act), skip=1)
    flag: Any = jax.ShapeDtypeStruct((), jnp.bool_)
    return trees.zeros(Transition(obs, action, reward, flag, flag, obs, extras, info))


def run_episodes(
    env: Env,
    policy: Policy,
    params: PyTree,
    key: jax.Array,
    carry: PyTree,
    index: jax.Array,
    limit: Any,
    result: PyTree,
    add: Callable[[PyTree, Transition], PyTree],
    ended: Callable[[PyTree], jax.Array],
) -> PyTree:
    """Resets the environments, and folds their steps into `result` until each has ended once."""
    _require_values(env, key, policy, params)
    start_key, key = jax.random.split(jax.random.fold_in(key, index[0]))
    source = _start(env, start_key, carry, len(index)).steps(env, policy, params, key)
    add = jax.jit(add)
    for _ in range(int(limit)):
        result = add(result, next(source)[0])  # a dummy step comes only after an end
        if np.asarray(ended(result)).all():
            break
    return result


def where_it_runs(env: Env, jitted: Callable[P, R]) -> Callable[P, R]:
    """Returns a jitted function as it is, or without `jit` if `env` runs on the host."""
    return inspect.unwrap(jitted) if env._on_host else jitted


def scan(body: Callable[[Any, Any], Any], carry: PyTree, xs: jax.Array) -> tuple[Any, Any]:
    """`jax.lax.scan` as a Python loop."""
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, jax.tree.map(lambda *rows: jnp.stack(rows), *ys)


def _start(env: Env, key: jax.Array, carry: PyTree, num_envs: int) -> _Run:
    _require_values(env, key, carry)
    env._require(num_envs)
    vector = cast(Vector, env._dynamics)
    obs, progress = vector.start(int(jax.random.bits(key, (), jnp.uint32)) >> 2)
    carries = (trees.repeat(carry, num_envs), trees.strong(carry))
    return _Run(vector, progress, obs, *carries, np.zeros(num_envs, bool))


@jit()
def _act(
    env: Env,
    policy: Policy,
    params: PyTree,
    obs: PyTree,
    key: jax.Array,
    carry: PyTree,
    initial_carry: PyTree,
    restart: Any,
) -> tuple[PyTree, ...]:
    key, policy_key = jax.random.split(key)
    carry = _policy.restart_carry(restart, initial_carry, carry)
    action, extras, carry = _policy.act(policy, params, obs, policy_key, carry, len(restart))
    _spaces.check_action(env.action_space, jax.tree.map(lambda x: x[0], action))
    return action, extras, carry, key


_restart_carry = jax.jit(_policy.restart_carry)


def _first_real(
    rows: list[tuple[Transition, np.ndarray]], num_steps: int
) -> tuple[Transition, list[tuple[Transition, np.ndarray]]]:
    """Stacks each environment's first real steps. Also returns the rows that hold more."""
    if trees.structure(rows[0][0]) != trees.structure(rows[-1][0]):
        raise ValueError(
            "Steps left from the last collect have other extras than this policy returns. Keep "
            "the extras alike, or call collector.init again."
        )
    real = np.stack([mask for _, mask in rows])
    rank = np.cumsum(real, 0)
    left = real & (rank > num_steps)
    ahead = [(step, mask) for (step, _), mask in zip(rows, left, strict=True) if mask.any()]
    used = 1 + np.flatnonzero((real & ~left).any(1))[-1]
    steps = jax.tree.map(_stack, *(step for step, _ in rows[:used]))
    if used > num_steps:
        order = np.argsort(~real[:used], axis=0, kind="stable")[:num_steps]
        steps = jax.tree.map(lambda x: x[order, np.arange(real.shape[1])], steps)
    return steps, ahead


def _stack(*rows: Any) -> Any:
    return jnp.stack(rows) if trees.is_key(rows[0]) else np.stack(rows)


def _to_numpy(x: jax.Array) -> Any:
    return x if trees.is_key(x) else np.asarray(x)


def _ticket(run: _Run) -> jax.Array:
    return jax.device_put(np.full(run.vector.size, run.progress.ticket, np.uint32))


def _require_values(env: Env, key: jax.Array, *others: PyTree) -> None:
    # Under jit, an operation on the key gives a tracer even if the key is a constant.
    leaves = jax.tree.leaves((jax.random.fold_in(key, 0), others))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise TypeError(
            f"{env.name} runs on the host: call the collector outside jit, scan, vmap and grad. "
            "It compiles the policy itself."
        )
