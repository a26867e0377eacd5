"""Running a policy in a batch of environments.

A policy is `policy(params, obs, key) -> (action, extras)` over the whole batch: every leaf of
`obs`, `action` and `extras` starts with the environment axis. A recurrent policy is
`policy(params, obs, key, carry) -> (action, extras, carry)`, and is chosen by passing `carry=`,
one environment's initial carry.
"""

from jaxroll.collector._collect import (
    Collector,
    collect,
    collect_with_values,
    example,
    init,
    reset,
)
from jaxroll.collector._episodes import collect_episodes, evaluate
from jaxroll.collector._policy import random_policy
from jaxroll.collector._unroll import unroll

__all__ = [
    "Collector",
    "collect",
    "collect_episodes",
    "collect_with_values",
    "evaluate",
    "example",
    "init",
    "random_policy",
    "reset",
    "unroll",
]
