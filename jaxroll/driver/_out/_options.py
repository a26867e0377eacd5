"""The arguments of `driver.run` that decide what is kept, and which of them go together."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxroll.driver._schedule import Schedule
from jaxroll.driver._team import Team


class Options(NamedTuple):
    """As they were given."""

    out: str | os.PathLike[str] | None
    env_id: str | None
    outputs: Sequence[Any] | None
    labels: Mapping[str, Any] | Sequence[str] | None
    config: Any
    resume: bool | str
    overwrite: bool
    save_in_background: bool
    keep_best: str | None

    def check(self, schedule: Schedule, team: Team, *, evaluates: bool) -> None:
        """Raises if one of them lacks what it needs, or contradicts another."""
        if isinstance(self.resume, str) and self.resume != "changed":
            raise ValueError(f'resume must be True, False or "changed", got {self.resume!r}')
        if self.overwrite and self.resume:
            raise ValueError("Pass resume=True to continue a run, or overwrite=True, but not both.")
        if self.out is None and (schedule.asks_to_save or self.resume):
            raise ValueError("checkpoint_every and resume need a folder, out=")
        if self.out is None and (schedule.keep > 1 or self.keep_best is not None):
            raise ValueError("keep and keep_best need a folder, out=")
        if self.keep_best is not None and not evaluates:
            raise ValueError("keep_best needs a function, evaluate=")
        if self.uses_checkpoints(schedule) and team.alone and jax.process_count() > 1:
            raise ValueError(
                "With several processes, checkpoints need a state from sharding.create. For a run "
                "of each process's own, pass checkpoint_every=False and no keep_best."
            )

    def uses_checkpoints(self, schedule: Schedule) -> bool:
        """Tells whether the run reads or writes any."""
        saves = schedule.checkpoint_every is not None or self.keep_best is not None
        return self.out is not None and bool(saves or self.resume)
