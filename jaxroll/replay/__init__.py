"""A replay buffer for steps, n-step transitions, sequences, goals and whole episodes."""

from jaxroll.replay._edit import add_fields, overwrite
from jaxroll.replay._episodes import episode_bounds, sample_episodes, sample_goals
from jaxroll.replay._init import init
from jaxroll.replay._load import from_steps
from jaxroll.replay._priorities import priorities, update_priorities
from jaxroll.replay._result import Sample, concatenate
from jaxroll.replay._sample import (
    contents,
    get,
    sample,
    sample_epoch,
    sample_n_step,
    sample_sequences,
)
from jaxroll.replay._state import Replay
from jaxroll.replay._write import add, extend, truncate

__all__ = [
    "Replay",
    "Sample",
    "add",
    "add_fields",
    "concatenate",
    "contents",
    "episode_bounds",
    "extend",
    "from_steps",
    "get",
    "init",
    "overwrite",
    "priorities",
    "sample",
    "sample_episodes",
    "sample_epoch",
    "sample_goals",
    "sample_n_step",
    "sample_sequences",
    "truncate",
    "update_priorities",
]
