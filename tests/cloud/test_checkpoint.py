"""`checkpoint` in a bucket."""

import collections
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import checkpoint, replay, sharding
from jaxroll.checkpoint import _manifest, _parts

pytestmark = pytest.mark.cloud


def tree(value):
    return {"a": jnp.full(3, value, "float32"), "n": value}


def value_at(url):
    found = checkpoint.restore(url, tree(0))
    chex.assert_trees_all_equal(found, tree(found["n"]))
    return found["n"]


def array_folders(emulator, url):
    return {name.partition("/")[0] for name in emulator.objects(url)} - {_manifest.MANIFEST}


def test_a_tree_comes_back_here_on_a_mesh_and_from_a_download(emulator, url, tmp_path, monkeypatch):
    def init():
        steps = jnp.arange(800.0).reshape(200, 4)
        buf = replay.extend(replay.init(0.0, capacity=1024, num_envs=4), steps)
        return {"buffer": buf, "key": jax.random.key(1), "params": jnp.ones(3, "bfloat16")}

    monkeypatch.setattr(_parts, "_PART_BYTES", 625)
    checkpoint.save(url, saved := init())
    for name, data in emulator.objects(url).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    spread = sharding.create(init, mesh=jax.sharding.Mesh(jax.devices()[:2], ("env",)))
    for path, like in [(url, saved), (f"{url}/", spread), (tmp_path, saved)]:
        chex.assert_trees_all_equal(checkpoint.restore(path, like), like)

    fetched = []
    emulator.hook = lambda _, name: fetched.append(name)
    assert checkpoint.restore(url, saved["params"], at="params").tolist() == [1, 1, 1]
    assert len({name.split("/")[2] for name in fetched if name.count("/") > 2} - {""}) == 1


def test_after_any_request_the_old_checkpoint_or_the_new_is_whole(emulator, url):
    checkpoint.save(url, tree(1))
    moments = []
    emulator.after = lambda *_: moments.append(emulator.objects(url))
    checkpoint.save(url, tree(2))
    emulator.after = lambda *_: None
    values = [value_at(emulator.upload(f"{url}-{i}", x)) for i, x in enumerate(moments)]
    assert [value for value, _ in itertools.groupby(values)] == [1, 2]
    assert len(array_folders(emulator, url)) == 1

    for i in (values.index(2) - 1, values.index(2)):  # The next save removes what a kill has left.
        killed = f"{url}-{i}"
        assert len(array_folders(emulator, killed)) == 2
        checkpoint.save(killed, tree(3))
        assert (value_at(killed), len(array_folders(emulator, killed))) == (3, 1)


def test_a_save_that_has_been_overtaken_changes_nothing(emulator, url, monkeypatch):
    def overtaken(folder, parts, write=_parts.write):
        write(folder, parts)
        monkeypatch.setattr(_parts, "write", write)
        checkpoint.save(url, tree(2))

    monkeypatch.setattr(_parts, "write", overtaken)
    with pytest.raises(FileExistsError, match="Another save"):
        checkpoint.save(url, tree(1))
    assert (value_at(url), len(array_folders(emulator, url))) == (2, 1)


@pytest.mark.parametrize("when", ["hook", "after"])
def test_a_passing_error_is_retried(emulator, url, no_backoff, when):
    """With `after`, the storage has done what it reports as failed."""
    tries = collections.Counter()

    def fail(method, name):
        """Every other request for the manifest fails, and the first of each other kind."""
        is_manifest = name.endswith(_manifest.MANIFEST)
        tries[kind := (method, is_manifest, "ocdbt" in name)] += 1
        return 503 * (tries[kind] % 2 if is_manifest else tries[kind] == 1)

    checkpoint.save(url, tree(1))
    setattr(emulator, when, fail)
    checkpoint.save(url, tree(2))
    assert (value_at(url), len(array_folders(emulator, url))) == (2, 1)


@pytest.mark.parametrize(
    ("status", "where", "kind"),
    [
        (503, _manifest.MANIFEST, OSError),
        (403, "ocdbt", PermissionError),
        (403, "", PermissionError),
    ],
)
def test_a_lasting_error_leaves_the_old_checkpoint(emulator, url, no_backoff, status, where, kind):
    checkpoint.save(url, tree(1))
    emulator.hook = lambda method, name: status * (method == "POST" and where in name)
    with pytest.raises(kind, match=url):
        checkpoint.save(url, tree(2))
    assert value_at(url) == 1


@pytest.mark.parametrize("where", ["", "ocdbt"])
def test_a_read_that_is_denied_is_not_called_absent_or_damaged(emulator, url, where):
    checkpoint.save(url, tree(1))
    emulator.hook = lambda _, name: 403 * (where in name)
    with pytest.raises(PermissionError, match="credentials"):
        value_at(url)


def test_damage_is_named(emulator, url):
    checkpoint.save(url, tree(1))
    objects = emulator.objects(url)
    name = next(name for name in objects if "/d/" in name)
    flipped = objects | {name: np.invert(np.frombuffer(objects[name], "uint8")).tobytes()}
    del objects[name]
    for i, (damaged, cause) in enumerate(
        [(flipped, "fails its checksum"), (objects, "is missing")]
    ):
        with pytest.raises(ValueError, match=f"{name} {cause}"):
            value_at(emulator.upload(f"{url}-{i}", damaged))


def test_wrong_paths_are_named(emulator, url):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        value_at(url)
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        checkpoint.save("gs://absent/run", tree(1))
    for path, message in [(f"{url}/a[1]", "misread"), (f"{url}/..", "misread"), ("gs://", "no bu")]:
        with pytest.raises(ValueError, match=message):
            checkpoint.save(path, tree(1))
    with pytest.raises(ValueError, match="not a jaxroll checkpoint"):
        checkpoint.save(emulator.upload(url, {"photo.jpg": b"x"}), tree(1))
    assert emulator.objects(url) == {"photo.jpg": b"x"}
