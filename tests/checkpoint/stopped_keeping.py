"""The program behind the folder `run-kept`: three seeds, whose best is ahead of their checkpoint.

`python -m tests.checkpoint.stopped_keeping FOLDER` wrote that folder. Never write it again.
"""

import contextlib
import sys
from math import nan
from pathlib import Path

from tests.checkpoint import stopped_run
from tests.driver import keeping
from tests.driver.test_resume import Crash, crash_at

SCORES = [[0, 7, 1, 2, 3], [0, 1, 2, 9, 4], [nan, nan, nan, nan, 0]]


def run(out, **options):
    return keeping.run(out, SCORES, keep=2, checkpoint_every=2, resume=True, **options)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with contextlib.suppress(Crash):
        run(out, callback=crash_at(3))
    for name in keeping.folders(out):
        stopped_run.blank_paths(out, name)
