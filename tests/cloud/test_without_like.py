"""`checkpoint.restore` with no `like`, and `checkpoint.describe`, in a bucket."""

import numpy as np
import pytest

from jaxroll import checkpoint
from jaxroll.checkpoint import _manifest, _parts

pytestmark = pytest.mark.cloud


def test_a_bucket_gives_only_what_is_asked_for(emulator, url, monkeypatch):
    monkeypatch.setattr(_parts, "_PART_BYTES", 625)
    large, path = np.arange(500) + 2**60, f"{url}/checkpoint"
    checkpoint.save(path, {"large": large, "params": [np.ones(3), 2]})
    np.testing.assert_array_equal(checkpoint.restore(path)["large"], large)
    with pytest.raises(ValueError, match=f"a run's folder.*{path}"):
        checkpoint.restore(url)

    fetched = []
    emulator.hook = lambda _, name: fetched.append(name)
    assert checkpoint.describe(path)["shape"].tolist() == [(500,), (3,), ()]
    assert {name.rpartition("/")[2] for name in fetched} == {_manifest.MANIFEST}
    weights, number = checkpoint.restore(path, at="params")
    assert (weights.tolist(), number) == ([1, 1, 1], 2)
    assert {name.split("/")[3] for name in fetched if name.count("/") > 3} == {"2"}
