"""A replay buffer for steps, n-step transitions and sequences, drawn uniformly or by priority."""

from jaxroll.replay._fields import add_fields
from jaxroll.replay._read import Sample, contents, get
from jaxroll.replay._sample import sample, sample_n_step, sample_sequences
from jaxroll.replay._state import Replay, init
from jaxroll.replay._write import add, extend, update_priorities

__all__ = [
    "Replay",
    "Sample",
    "add",
    "add_fields",
    "contents",
    "extend",
    "get",
    "init",
    "sample",
    "sample_n_step",
    "sample_sequences",
    "update_priorities",
]
