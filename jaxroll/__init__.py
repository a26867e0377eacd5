"""Everything between the environment and the loss, for reinforcement learning in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxroll._core.count import Count
from jaxroll._core.faults import FaultError, check
from jaxroll._core.state import State, field
from jaxroll.transition import Transition

if TYPE_CHECKING:
    from jaxroll import (
        actors,
        checkpoint,
        collector,
        compare,
        datasets,
        debug,
        driver,
        envs,
        episodes,
        fifo,
        logs,
        monitor,
        normalizer,
        plot,
        replay,
        returns,
        reward_scaler,
        rollout,
        sharding,
        stats,
    )

__version__ = "0.1.0"

__all__ = [
    "Count",
    "FaultError",
    "State",
    "Transition",
    "actors",
    "check",
    "checkpoint",
    "collector",
    "compare",
    "datasets",
    "debug",
    "driver",
    "envs",
    "episodes",
    "field",
    "fifo",
    "logs",
    "monitor",
    "normalizer",
    "plot",
    "replay",
    "returns",
    "reward_scaler",
    "rollout",
    "sharding",
    "stats",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a module when it is first used, so that `import jaxroll` stays light."""
    if name in __all__:
        return importlib.import_module(f"jaxroll.{name}")
    raise AttributeError(f"module 'jaxroll' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
