"""Targets of the user's own, to ride in minibatches."""

from jaxroll._core import checks, trees
from jaxroll._core.jit import jit
from jaxroll._core.trees import PyTree
from jaxroll.rollout._state import Rollout, any_agent, checked_shape


@jit()
def with_targets(
    buf: Rollout, *, advantage: PyTree = None, target: PyTree = None, value: PyTree = None
) -> Rollout:
    """Finishes a rollout with estimates of your own, which its minibatches then hold.

    Each is any pytree of `[T, N, ...]` arrays. It is stored as given, with its gradient, but
    zero at steps that the mask leaves out for all agents. One that is not given stays as it was
    after `finish` or an earlier call, or else is None.

    Args:
        buf: The rollout, finished or not.
        advantage: Becomes `batch.advantage`.
        target: Becomes `batch.target`.
        value: Becomes `batch.value`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxroll import Transition, rollout
        >>> x, no = jnp.zeros((8, 4)), jnp.zeros((8, 4), bool)
        >>> buf = rollout.from_steps(Transition(x, x, x, no, no, x))
        >>> buf = rollout.with_targets(buf, target={"policy": jnp.ones((8, 4, 9)), "outcome": x})
        >>> rollout.sample(buf, jax.random.key(0), 0, num_minibatches=2).target["policy"].shape
        (16, 9)
    """
    shape = checked_shape(buf)
    given = {"value": value, "advantage": advantage, "target": target}
    estimates = dict(buf._estimates or dict.fromkeys(given))
    for name, tree in given.items():
        if tree is not None:
            checks.leading(name, tree, shape)
            estimates[name] = trees.keep(any_agent(buf._mask, len(shape)), trees.strong(tree))
    return buf.replace(_estimates=estimates)
