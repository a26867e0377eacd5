"""A run whose scores are given in advance, and what its folder should then keep."""

import io
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import checkpoint, driver
from jaxroll._io import paths, stores
from jaxroll.checkpoint import _manifest

KEY = jax.random.key(0)
LENGTH = 8  # of every table, so that all share one compiled program


def init(scores):
    """`scores[..., n]` is the evaluation after `n` updates. Leading axes are seeds."""
    scores = np.float32(scores)
    padding = [(0, 0)] * (scores.ndim - 1) + [(0, LENGTH - scores.shape[-1])]
    return {"n": jnp.zeros(scores.shape[:-1], "int32"), "scores": np.pad(scores, padding)}


def update(state, key):
    return state | {"n": state["n"] + 1}, {}


def evaluate(state, key):
    score = jnp.take_along_axis(state["scores"], state["n"][..., None], -1)[..., 0]
    return {"return": score, "cost": {"both": jnp.stack([score, -score], -1)}}


def run(out, scores, state=None, key=None, **options):
    shape = np.shape(scores)
    key = (jax.random.split(KEY, shape[:-1]) if shape[:-1] else KEY) if key is None else key
    defaults = {"num_updates": shape[-1] - 1, "progress": False, "chunk_size": 1}
    defaults |= {"evaluate": evaluate, "evaluate_every": 1, "keep_best": "return"}
    return driver.run(update, state or init(scores), key, out=out, **defaults | options)


@pytest.fixture
def without_orbax(monkeypatch):
    """Stores a part as one file. Tests of hundreds of saves would spend their time in Orbax."""

    def save(path, arrays):
        np.savez(data := io.BytesIO(), **arrays)
        stores.at(path / "arrays.npz").write(data.getvalue())

    def load(path, shardings):
        return dict(np.load(io.BytesIO(stores.at(path / "arrays.npz").read())))

    monkeypatch.setattr("jaxroll.checkpoint._orbax.save", save)
    monkeypatch.setattr("jaxroll.checkpoint._orbax.load", load)


def first_highest(scores):
    """The oracle: where the highest number first stands, or -1."""
    numbers = [x for x in scores if not math.isnan(x)]
    return scores.index(max(numbers)) if numbers else -1


def manifest(path):
    return json.loads((paths.locate(path) / _manifest.MANIFEST).read_text())


def updates_in(path):
    shape = manifest(path)["arrays"]["n"]["shape"]
    return checkpoint.restore(path, np.zeros(shape, "int32"), at="n").tolist()


def folders(out):
    return sorted(stores.at(paths.locate(out)).entries()[0])


def kept(out):
    """The number of updates that each checkpoint claims."""
    return {name: manifest(f"{out}/{name}")["notes"]["num_updates"] for name in folders(out)}


def held(out):
    """What each finished checkpoint holds, after checking it against its notes."""
    found = {}
    for name in folders(out):
        if _manifest.exists(paths.locate(f"{out}/{name}")):
            found[name] = updates_in(f"{out}/{name}")
            assert np.all(np.equal(found[name], manifest(f"{out}/{name}")["notes"]["num_updates"]))
    return found


def assert_nothing_else(files):
    """`files` has the bytes of a run's files by name. Each checkpoint has only what it lists."""
    for top in {x.partition("/")[0] for x in files if x.startswith(("best/", "checkpoint"))}:
        saved = json.loads(files[f"{top}/{_manifest.MANIFEST}"])
        listed = {_manifest.MANIFEST, *(f"{saved['folder']}/{x}" for x in saved["files"])}
        assert {x.partition("/")[2] for x in files if x.startswith(f"{top}/")} == listed
