"""`collect_with_values` for environments on the host, where the critic runs after the steps."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxroll._core import closures, trees
from jaxroll._core.trees import PyTree
from jaxroll.collector import _host, _policy
from jaxroll.collector._policy import Agent
from jaxroll.collector._state import Collector
from jaxroll.collector._values import Critic
from jaxroll.envs import Env
from jaxroll.transition import Transition


def collect(
    col: Collector, env: Env, agent: Agent, critic: Critic, key: chex.PRNGKey, num_steps: int
) -> tuple[Collector, Transition, PyTree, PyTree]:
    """`collector.collect_with_values`."""
    _host.check_not_traced(env, key, col, agent)
    # A critic that fails must do so before any step, which could not be taken back.
    jax.eval_shape(lambda: critic(critic.inputs(col.obs, col.carry)))
    if critic.is_recurrent:
        agent = agent._replace(policy=Partial(_act_noting_carries, agent.policy))
    col, steps = _host.collect(col, env, agent, key, num_steps, "auto")
    carries = (None, None)
    if critic.is_recurrent:
        extras, carries = steps.extras
        steps = steps.replace(extras=extras)
    return col, steps, *_of_steps(critic, steps, carries)


def _act_noting_carries(
    policy: Partial, params: PyTree, obs: PyTree, key: jax.Array, carry: PyTree
) -> tuple[Any, ...]:
    size = len(jax.tree.leaves(obs)[0])
    action, extras, after = _policy.act(Agent(policy, params, None), obs, key, carry, size)
    return action, (extras, (carry, after)), after


@closures.jit()
def _of_steps(critic: Critic, steps: Transition, carries: PyTree) -> tuple[PyTree, PyTree]:
    evaluate = jax.jit(lambda inputs: critic(inputs))
    is_cut = steps.truncated.at[-1].set(True)

    def at_one_time(x: tuple[PyTree, PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        inputs, successor, is_cut = x
        value = evaluate(inputs)
        return value, jax.lax.cond(is_cut.any(), lambda: evaluate(successor), lambda: value)

    inputs = map(critic.inputs, (steps.obs, steps.next_obs), carries)
    value, own = jax.lax.map(at_one_time, (*inputs, is_cut))
    return value, trees.select(is_cut, own, jax.tree.map(lambda x: jnp.roll(x, -1, 0), value))
