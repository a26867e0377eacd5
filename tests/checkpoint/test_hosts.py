import re

import numpy as np
import pytest

from jaxroll import checkpoint
from tests.checkpoint import two_hosts
from tests.support import in_two_processes

UNSHARED = "OSError: Process . does not see .* Storage must be shared.*"
EXPECTED = {
    "nothing saved": "FileNotFoundError: .* storage must be shared.",
    "stale manifest": [None, 2, None, 3],
    "late shards": [None, 4],
    "full disk in 0": [r"OSError: \[Errno 27\].*", 4],
    "full disk in 1": [r"OSError: \[Errno 27\].*", 4],
    "ctrl-c": ["KeyboardInterrupt:", 4],
    "locked": ["FileExistsError: .* in progress.", 4],
    "unlike": "ValueError: .* extra is in like, but not in the checkpoint.",
    "unseen shards": [UNSHARED, 4],
    "unshared restore": UNSHARED,
    "unshared save": [UNSHARED, 4],
    "afterwards": [None, 6],
    "without like": 6,
}


def as_text(outcome):
    return " ".join(map(str, outcome if isinstance(outcome, list) else [outcome]))


@pytest.mark.slow
def test_two_processes_succeed_and_fail_together(tmp_path, loopback_only):
    outcomes, others = in_two_processes("tests.checkpoint.two_hosts", tmp_path, loopback_only)
    assert outcomes == others
    for case, expected in EXPECTED.items():
        assert re.fullmatch(as_text(expected), " ".join(as_text(outcomes[case]).split())), case
    alone = checkpoint.restore(tmp_path / "shared", at="x")
    np.testing.assert_array_equal(alone, two_hosts.values(6))
