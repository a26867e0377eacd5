"""On-policy storage: steps in, advantages and shuffled minibatches out."""

from jaxroll.rollout._finish import finish
from jaxroll.rollout._sample import Batch, minibatches, sample, scan
from jaxroll.rollout._state import Rollout, add, from_steps, init, reset

__all__ = [
    "Batch",
    "Rollout",
    "add",
    "finish",
    "from_steps",
    "init",
    "minibatches",
    "reset",
    "sample",
    "scan",
]
