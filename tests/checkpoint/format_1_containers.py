"""The tree in the folder `format-1-containers`: what the arrays' names alone would not tell.

`python -m tests.checkpoint.format_1_containers FOLDER` wrote that folder. Never write it again.
"""

import sys
from pathlib import Path

import numpy as np

from jaxroll import Count
from tests.checkpoint import format_1


def build():
    return {
        "layers": [(np.float32([1, 2]), 3), (), None],
        "text": {"0": 4, "1": 5},
        "numbers": {0: 6, 1: 7},
        "bounds": {"high": np.uint32(9), "low": np.uint32(8)},
        "count": Count.of(2**40 + 5),
    }


if __name__ == "__main__":
    format_1.write(Path(sys.argv[1]), build())
