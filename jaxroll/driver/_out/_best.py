"""`keep_best`: each run's highest score so far, and whether the latest evaluation beats it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxroll._core import checks
from jaxroll._io import processes
from jaxroll.driver import _evaluation
from jaxroll.driver._out import _rows
from jaxroll.driver._result import DivergedRuns
from jaxroll.logs import _flatten


class Best:
    """The scores of the state in `out/best`.

    Attributes:
        column: The score's name in the logs, once that is known.
    """

    def __init__(self, name: str, diverged: DivergedRuns) -> None:
        if not isinstance(name, str):
            raise TypeError(f'keep_best must be a name, such as "return", got {name!r}')
        self._columns = (f"eval/{name}", name)
        self._diverged = diverged
        self._scores = np.full(diverged.shape, np.nan)
        self._updates = np.full(diverged.shape, -1)
        self._latest = self._scores
        self._latest_at = -1
        self.column: str | None = None

    def check(self, evaluation: Mapping[str, Any]) -> None:
        """Raises unless an evaluation has a number of this name."""
        found = [k for k, x in self._rows(evaluation)[0].items() if not isinstance(x, str)]
        self.column = next((x for x in self._columns if x in found), None)
        if self.column is None:
            name = self._columns[1]
            names = [x.removeprefix("eval/") for x in found]
            raise ValueError(
                f"keep_best={name!r} is not among the numbers that evaluate returns: "
                f"{names!r:.1000}. {checks.suggestion(name, names)}".rstrip()
            )

    def go_on_from(self, notes: dict[str, Any]) -> bool:
        """Takes the scores of a stored best, unless they measure something else."""
        if notes["best"] not in ([self.column] if self.column else self._columns):
            return False
        self.column = notes["best"]
        self._scores = np.array(notes["score"], float)
        self._updates = np.array(notes["num_updates"])
        return True

    def offer(self, evaluation: Mapping[str, Any], done: int) -> None:
        """Notes the first process's evaluation, since an eager one may differ in each."""

        def scores() -> list[float]:
            return [float(row.get(self.column or "", np.nan)) for row in self._rows(evaluation)]

        self._latest = np.reshape(processes.from_first(scores), self._diverged.shape)
        self._latest_at = done

    def improved(self, done: int) -> np.ndarray:
        """Tells for each run whether its state after so many updates is its best."""
        is_valid = ~np.isnan(self._latest) & ~self._diverged.mask & (self._latest_at == done)
        return np.asarray(is_valid & (np.isnan(self._scores) | (self._latest > self._scores)))

    def accept(self, done: int) -> tuple[dict[str, Any], np.ndarray]:
        """Takes the better scores. Returns the notes to store, and the runs whose best stays."""
        improved = self.improved(done)
        stays = np.asarray(~improved & ~np.isnan(self._scores))
        self._scores = np.where(improved, self._latest, self._scores)
        self._updates = np.where(improved, done, self._updates)
        scores = np.where(np.isnan(self._scores), np.array(None), self._scores)  # JSON has no NaN.
        notes = {"best": self.column, "score": scores.tolist()}
        return notes | {"num_updates": self._updates.tolist()}, stays

    def summary(self) -> dict[str, Any]:
        """Returns `Result.best`."""
        return {"score": self._scores.copy()[()], "num_updates": self._updates.copy()[()]}

    def _rows(self, evaluation: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns the cells that the logs get for each run."""
        row = _evaluation.joined(None, evaluation)
        shape = self._diverged.shape
        runs = range(self._scores.size)
        return [dict(_flatten.scalars(_rows.of_run(row, run, shape))) for run in runs]
