import os

import pytest


@pytest.fixture(autouse=True)
def with_the_flags_that_users_have():
    if "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", ""):
        pytest.fail("Run these alone, with pytest -m default_compiler.", pytrace=False)
