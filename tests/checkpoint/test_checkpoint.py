import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxroll import Transition, checkpoint, monitor, normalizer, replay, rollout, sharding
from jaxroll.checkpoint import _disk, _orbax, _parts
from jaxroll.replay._storage import _layout

MANIFEST = "jaxroll-checkpoint.json"
STEP = Transition(0.0, 0, 0.0, False, False, 0.0)


def round_trip(path, tree, like=None):
    checkpoint.save(path, tree)
    return checkpoint.restore(path, tree if like is None else like)


def full_buffer(width=8, **options):
    rng = np.random.default_rng(0)
    steps = {"x": rng.random((6, 8, width), np.float32), "done": rng.random((6, 8)) < 0.5}
    example = jax.tree.map(lambda x: x[0, 0], steps)
    return replay.extend(replay.init(example, capacity=48, num_envs=8, **options), steps), steps


def test_leaves_of_every_type_come_back_as_they_were(tmp_path):
    params = {"a/b": jnp.array([np.nan, -0.0]), "a": {"b": jnp.ones(2, jnp.bfloat16)}, "é.": None}
    tree = {
        "params": params,
        "optimizer": optax.adam(0.1).init(params),
        "keys": (jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")),
        "raw": jax.random.PRNGKey(3),
        "weak": jnp.full(2, 1.5),
        "empty": jnp.zeros((0, 3)),
        "host": [np.arange(3) + 2**40, np.float32(2), 0.1, 2**40, True, 1j],
    }
    restored = round_trip(tmp_path, tree)
    chex.assert_trees_all_equal(restored, tree)
    for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(tree), strict=True):
        assert type(got) is type(want)
        if isinstance(want, jax.Array):
            assert (jax.typeof(got), got.committed) == (jax.typeof(want), False)
    assert np.signbit(restored["params"]["a/b"][1])


@pytest.mark.parametrize("tree", [{}, 5, np.zeros(0)])
def test_a_tree_may_be_empty_or_one_leaf(tmp_path, tree):
    chex.assert_trees_all_equal(round_trip(tmp_path, tree), tree)


def test_python_numbers_fit_the_arrays_that_jit_makes_of_them(tmp_path):
    arrays = [jnp.int32(0), jnp.float32(0)]
    assert round_trip(tmp_path, [jnp.int32(3), jnp.float32(0.5)], [0, 0.0]) == [3, 0.5]
    chex.assert_trees_all_equal_dtypes(round_trip(tmp_path, [3, 0.5], arrays), arrays)
    with pytest.raises(ValueError, match="does not fit"):
        round_trip(tmp_path, [2**40, 0.5], arrays)


def test_large_arrays_go_in_parts_and_onto_other_meshes(tmp_path, monkeypatch):
    monkeypatch.setattr(_parts, "_PART_BYTES", 1100)
    buf, steps = full_buffer(priority_exponent=0.5)
    buf = replay.update_priorities(buf, jnp.arange(48), jnp.arange(48.0))
    tree = {
        "buffer": buf,
        "host": np.arange(200.0),
        "keys": jax.random.split(jax.random.key(0), 150),
    }

    def on(size, kind):
        mesh = jax.make_mesh((size,), ("env",), (kind,))
        return jax.tree.map(
            lambda x, spec: (
                jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
                if isinstance(x, jax.Array)
                else x
            ),
            tree,
            sharding.specs(tree),
        )

    restored = tree
    for like in (on(8, AxisType.Explicit), on(2, AxisType.Auto)):
        restored = round_trip(tmp_path, restored, like)
        for got, want in zip(
            *(jax.tree.leaves(x["buffer"]) for x in (restored, like)), strict=True
        ):
            assert got.sharding == want.sharding
    arrays = json.loads((tmp_path / MANIFEST).read_text())["arrays"]
    assert [len(arrays[name]["parts"]) for name in ("buffer/steps/x", "host", "keys")] == [2, 2, 2]
    restored = round_trip(tmp_path, restored, tree)
    chex.assert_trees_all_equal(restored, tree)
    chex.assert_trees_all_equal(replay.contents(restored["buffer"]).data, steps)


def test_vmapped_states_come_back(tmp_path):
    def init(exponent):
        buf = replay.init(STEP, capacity=6, priority_exponent=exponent, compact=True)
        return replay.add(buf, STEP), monitor.init(num_envs=2, capacity=4)

    tree = jax.jit(jax.vmap(init))(jnp.array([0.5, 1.0]))
    like = jax.eval_shape(lambda: tree)
    chex.assert_trees_all_equal(round_trip(tmp_path, tree, like), tree)


def test_a_checkpoint_outlives_the_packing_of_rows(tmp_path, monkeypatch):
    old, steps = full_buffer(width=70)
    checkpoint.save(tmp_path, old)
    with monkeypatch.context() as patch:
        patch.setattr(_layout, "_cut", lambda width, *_: [(0, width + 5)])
        patch.setattr(_layout, "_plan", _layout._plan.__wrapped__)
        jax.clear_caches()
        like = jax.eval_shape(lambda: full_buffer(width=70)[0])
        restored = checkpoint.restore(tmp_path, like)
        contents = replay.contents(restored).data
    jax.clear_caches()
    assert [x.shape for x in jax.tree.leaves(like)] != [x.shape for x in jax.tree.leaves(old)]
    chex.assert_trees_all_equal(contents, steps)


def states(**changes):
    options = {"capacity": 8, "num_envs": 2, "example": STEP, **changes.pop("replay_options", {})}
    return {
        "replay": jax.eval_shape(lambda: replay.init(**options)),
        "monitor": jax.eval_shape(lambda: monitor.init(num_envs=2, capacity=4, shards=2)),
        "w": np.zeros(3, np.float32),
        **changes,
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    checkpoint.save(path, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), states()))
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"replay_options": {"capacity": 16}}, "Replay at replay .* capacity=8, .* capacity=16"),
        ({"replay_options": {"num_envs": 4}}, "num_envs=2, but like has num_envs=4"),
        ({"replay_options": {"priority_exponent": 1}}, "priority_exponent=None"),
        ({"replay_options": {"compact": True}}, "compact=None, but like has compact=True"),
        (
            {"replay_options": {"example": STEP.replace(action=0.0)}},
            "steps/action was saved as int",
        ),
        ({"monitor": lambda: monitor.init(num_envs=2, per_env=3)}, "like has per_env=3"),
        ({"monitor": lambda: rollout.init(STEP, num_steps=2)}, "has Monitor, but like has Rollout"),
        ({"w": lambda: normalizer.init(0.0)}, "At w the checkpoint has no state"),
        ({"w": np.zeros(4, np.float32)}, r"w was saved as float32\[3\], but like has float32\[4\]"),
        ({"w": np.zeros(3, np.float16)}, "like has float16"),
        ({"w": None}, "w is in the checkpoint, but not in like"),
        ({"v": 1}, "v is in like, but not in the checkpoint"),
    ],
)
def test_a_mismatch_is_named(saved, changes, message):
    changes = {name: jax.eval_shape(x) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(ValueError, match=message):
        checkpoint.restore(saved, states(**changes))


def test_a_bad_tree_leaves_the_checkpoint_alone(tmp_path):
    checkpoint.save(tmp_path, 1)
    deleted = jnp.ones(2)
    deleted.delete()
    for leaf, kind, message in [
        ("text", TypeError, r"\['x'\] is 'text'"),
        (np.array([None]), TypeError, "only numbers"),
        (2**70, TypeError, "only numbers"),
        (jax.ShapeDtypeStruct((), "int32"), TypeError, "no values"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked array"),
        (deleted, ValueError, "donated"),
    ]:
        with pytest.raises(kind, match=message):
            checkpoint.save(tmp_path, {"x": leaf})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: checkpoint.save(tmp_path, x))(1)
    assert checkpoint.restore(tmp_path, 0) == 1


def test_what_is_not_a_checkpoint_is_neither_read_nor_replaced(tmp_path):
    (thesis := tmp_path / "thesis.tex").write_text("mine")
    for path in (tmp_path, thesis):
        for function in (checkpoint.save, checkpoint.restore):
            with pytest.raises(ValueError, match="not a jaxroll checkpoint"):
                function(path, 1)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.restore(tmp_path / "absent", 1)
    with pytest.raises(ValueError, match="is a URL"):
        checkpoint.save(tmp_path.as_uri(), 1)


def test_saving_again_frees_the_old_arrays_and_keeps_other_files(tmp_path):
    checkpoint.save(tmp_path, 1)
    (tmp_path / "notes.txt").write_text("mine")
    assert round_trip(tmp_path, 2) == 2
    assert {x.name for x in tmp_path.iterdir()} == {MANIFEST, "jaxroll-arrays-1", "notes.txt"}


def test_a_second_save_at_the_same_time_is_refused(tmp_path):
    with _disk._locked(tmp_path), pytest.raises(FileExistsError, match="in progress"):
        checkpoint.save(tmp_path, 1)


def test_a_save_that_fails_leaves_the_last_one(tmp_path, monkeypatch):
    def disk_full(path, arrays):
        path.mkdir()
        raise OSError("No space left on device")

    checkpoint.save(tmp_path, 1)
    monkeypatch.setattr(_orbax, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(tmp_path, 2)
    assert checkpoint.restore(tmp_path, 0) == 1
    assert not list((tmp_path / "jaxroll-arrays-1").iterdir())


def test_damage_and_newer_formats_get_clear_errors(tmp_path):
    tree = {"x": np.random.default_rng(0).random(1000)}
    checkpoint.save(tmp_path, tree)
    for file in [x for x in tmp_path.rglob("*") if x.is_file()]:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match="is damaged"):
            checkpoint.restore(tmp_path, tree)
        file.write_bytes(whole)

    manifest = json.loads((tmp_path / MANIFEST).read_text())
    for changes in ({"notes": {"num_updates": 7}}, {"folder": None}, {"crc32": None}):
        (tmp_path / MANIFEST).write_text(json.dumps(manifest | changes))
        with pytest.raises(ValueError, match="json fails its checksum"):
            checkpoint.restore(tmp_path, tree)
    for changes, message in [
        ({"arrays": {"x": {}}}, "bad entry"),
        ({"folder": ".."}, "no valid 'folder'"),
        ({"format": 2}, "format 2.* Upgrade"),
    ]:
        _disk._store(tmp_path, manifest | changes)
        with pytest.raises(ValueError, match=message):
            checkpoint.restore(tmp_path, tree)
    with pytest.raises(ValueError, match="format 2"):
        checkpoint.save(tmp_path, tree)

    (tmp_path / MANIFEST).write_text(json.dumps(manifest, indent=2, sort_keys=True), newline="\r\n")
    np.testing.assert_array_equal(checkpoint.restore(tmp_path, tree)["x"], tree["x"])
    largest = max(tmp_path.rglob("d/*"), key=lambda x: x.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with pytest.raises(ValueError, match="is damaged"):
        checkpoint.restore(tmp_path, tree)


SAVE_FOREVER = """
import itertools, sys
import numpy as np
from jaxroll import checkpoint
from jaxroll.checkpoint import _parts

_parts._PART_BYTES = 4000
for n in itertools.count(int(sys.argv[2])):
    checkpoint.save(sys.argv[1], {"n": n, "x": np.full(1000, n)})
    print(n, flush=True)
"""


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    """A stopped process leaves the files that a killed one would, so one serves many times."""
    rng, last, mid_save = np.random.default_rng(0), 0, 0

    def check():
        tree = checkpoint.restore(tmp_path, {"n": 0, "x": np.zeros(1000, int)})
        assert tree["n"] >= last
        assert (tree["x"] == tree["n"]).all()
        return tree["n"]

    for _ in range(3):
        command = [sys.executable, "-c", SAVE_FOREVER, tmp_path, str(last + 1)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                last = int(process.stdout.readline())
                for _ in range(30):
                    time.sleep(rng.uniform(0, 0.05))
                    process.send_signal(signal.SIGSTOP)
                    os.waitpid(process.pid, os.WUNTRACED)
                    last = check()
                    mid_save += len(list(tmp_path.glob("jaxroll-arrays-*"))) > 1
                    process.send_signal(signal.SIGCONT)
            finally:
                process.kill()
        last = check()
    assert mid_save


def test_a_first_save_that_was_killed_does_not_block_the_next(tmp_path):
    _disk._store(tmp_path, {"folder": None})
    (tmp_path / "jaxroll-arrays-0/0").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="no save to it has finished"):
        checkpoint.restore(tmp_path, 0)
    assert round_trip(tmp_path, 4) == 4


@pytest.mark.parametrize(
    ("value", "like"),
    [
        (2**40, np.int32(0)),
        (300, np.uint8(0)),
        (-1, np.uint64(0)),
        (1e5, np.float16(0)),
        (1e300, jax.ShapeDtypeStruct((), jnp.float32, weak_type=True)),
        (1e300, jax.ShapeDtypeStruct((), jnp.bfloat16)),
        (1e300j, np.complex64(0)),
    ],
)
def test_a_python_number_is_not_wrapped_or_made_infinite(tmp_path, value, like):
    with pytest.raises(ValueError, match=f"a was saved as .*, which does not fit {like.dtype}"):
        round_trip(tmp_path, {"a": value}, {"a": like})


def test_a_python_number_may_be_infinite_or_rounded(tmp_path):
    values = [np.inf, np.nan, 0.1]
    np.testing.assert_array_equal(
        round_trip(tmp_path, values, [np.float32(0)] * 3), np.float32(values)
    )


@pytest.mark.parametrize("others", [{}, {"b": np.float32(1)}])
def test_a_buffer_of_64_bit_values_needs_x64(tmp_path, others):
    step = {"a": np.int64(2**40), **others}
    with jax.enable_x64(True):
        buf = jax.device_get(replay.add(replay.init(step, capacity=1), step))
        assert replay.contents(round_trip(tmp_path, buf)).data["a"] == 2**40
    for function in (checkpoint.save, checkpoint.restore):
        with pytest.raises(ValueError, match=r"steps holds 64-bit values.*jax_enable_x64"):
            function(tmp_path, buf)


def test_a_notebook_does_not_narrow_what_it_restores(tmp_path):
    """Under a running event loop Orbax may load in another thread, where x64 is off."""

    async def cell():
        everywhere = NamedSharding(Mesh(jax.devices(), ("env",)), jax.P())
        try:
            return round_trip(tmp_path, jax.device_put(np.array([2**40]), everywhere)).tolist()
        except ValueError as error:
            return "jax_enable_x64" in str(error)

    with jax.enable_x64(True):
        assert asyncio.run(cell()) in ([2**40], True)
