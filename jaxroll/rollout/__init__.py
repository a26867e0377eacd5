"""On-policy storage: steps in, advantages and shuffled minibatches out."""

from jaxroll.rollout._filling import add, extend, from_steps, init, reset
from jaxroll.rollout._finish import finish, with_targets
from jaxroll.rollout._sample import Batch, minibatches, sample, scan
from jaxroll.rollout._state import Rollout

__all__ = [
    "Batch",
    "Rollout",
    "add",
    "extend",
    "finish",
    "from_steps",
    "init",
    "minibatches",
    "reset",
    "sample",
    "scan",
    "with_targets",
]
