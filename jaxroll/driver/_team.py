"""Agreement between processes, so that all end a chunk, save, stop or fail at once."""

import contextlib
from typing import Any

import jax

from jaxroll._io import processes
from jaxroll.driver._signals import Signals


class Team:
    """The processes that share a state, and the signals that they have received.

    Attributes:
        alone: Whether this process holds all of the state.
        is_leader: Whether this process writes the logs and shows the bar.
    """

    def __init__(self, state: Any) -> None:
        arrays = (x for x in jax.tree.leaves(state) if isinstance(x, jax.Array))
        self.alone = all(x.is_fully_addressable for x in arrays)
        self.is_leader = self.alone or processes.is_first()
        self.signals = Signals()

    def agree(self, *values: int) -> list[int]:
        """Returns the largest of each value over all processes, whose clocks and signals differ."""
        return list(values) if self.alone else processes.largest(values)

    def share_signals(self) -> int:
        """Gives all processes the signal that any has received, and returns its number or 0."""
        [number] = self.agree(self.signals.number)
        self.signals.add(number)
        return number

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Raises in all processes if the block raises in one. The rest would wait for it."""
        message = f"The run failed in process {jax.process_index()}. Its output says why."
        # A second Ctrl-C must not wait for a process that may be stuck.
        return processes.together(alone=self.alone, message=message, shared=Exception)

    def may_blame_signal(self) -> bool:
        """Tells whether an error in the user's code should end the run as a signal does.

        A signal also kills the workers of an AsyncVectorEnv, whose next step then fails. With
        several processes the error is raised, since the others would not know of it.
        """
        return self.alone and bool(self.signals.number)
