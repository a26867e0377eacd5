"""`checkpoint.restore(at=)`."""

import shutil
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import checkpoint, replay
from jaxroll.checkpoint import _parts
from tests.checkpoint import format_1


class Learner(NamedTuple):
    params: dict
    params_target: dict


def agent():
    params = {"w": jnp.arange(6.0).reshape(2, 3), "a/b": [jnp.int32(1), jax.random.key(3)]}
    buf = replay.extend(replay.init(0.0, capacity=1024), jnp.arange(1000.0))
    return {"buffer": buf, "learner": Learner(params, {"w": -params["w"]}), "step": 7}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_parts, "_PART_BYTES", 1500)
        checkpoint.save(folder := tmp_path_factory.mktemp("saved"), tree := agent())
    return folder, tree


@pytest.mark.parametrize(
    ("at", "pick"),
    [
        ("learner/params", lambda x: x["learner"].params),
        ("/learner/", lambda x: x["learner"]),
        ("learner/params/a%2Fb/1", lambda x: x["learner"].params["a/b"][1]),
        ("buffer", lambda x: x["buffer"]),
        ("step", lambda x: x["step"]),
        ("", lambda x: x),
    ],
)
def test_a_subtree_is_what_was_saved_there(saved, at, pick):
    folder, tree = saved
    like = jax.eval_shape(lambda: pick(tree))
    chex.assert_trees_all_equal(checkpoint.restore(folder, like, at=at), pick(tree))


def test_the_buffer_is_not_read(saved, tmp_path):
    folder, tree = Path(shutil.copytree(saved[0], tmp_path / "copy")), saved[1]
    *of_the_buffer, last = sorted(folder.glob("jaxroll-arrays-*/*"))
    assert len(of_the_buffer) >= 3
    for part in of_the_buffer:
        shutil.rmtree(part)
    learner = checkpoint.restore(folder, tree["learner"], at="learner")
    chex.assert_trees_all_equal(learner, tree["learner"])
    with pytest.raises(ValueError, match="is missing"):
        checkpoint.restore(folder, tree)
    max((x for x in last.rglob("*") if x.is_file()), key=str).write_bytes(b"")
    with pytest.raises(ValueError, match="is damaged"):
        checkpoint.restore(folder, tree["learner"], at="learner")


def test_a_released_checkpoint_has_subtrees():
    folder = Path(__file__).parent / "format-1"
    plain = checkpoint.restore(folder, format_1.plain(), at="plain")
    chex.assert_trees_all_equal(plain, format_1.plain())
    assert checkpoint.restore(folder, np.float32(0), at="normalizer/mean/x") == 3.25
    buf = checkpoint.restore(folder, jax.eval_shape(format_1.build)["stacked"], at="stacked")
    newest = jax.tree.map(lambda x: x[2:], format_1.make_steps())
    chex.assert_trees_all_equal(replay.contents(buf).data, newest)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("params", "Did you mean 'learner/params'"),
        ("learner.params", "Did you mean 'learner/params'"),
        ("learner/param", "Did you mean 'learner/params'.* It has learner/params, learner/params_"),
        ("zzz", r"no 'zzz'\. It has buffer, learner, step\."),
        ("learner/params_target", "differs from the tree given as like=.*\n.*a%2Fb"),
    ],
)
def test_a_wrong_name_gets_the_near_matches(saved, at, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.restore(saved[0], saved[1]["learner"].params, at=at)


def test_the_name_is_a_string(saved):
    with pytest.raises(TypeError, match="at must be a string"):
        checkpoint.restore(saved[0], 0, at=("learner", "params"))
