"""`keep=` and `keep_best=` in a bucket."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxroll import checkpoint
from jaxroll.checkpoint import _manifest
from tests.cloud.test_driver import scratch
from tests.driver import keeping
from tests.driver.keeping import folders, held, run, without_orbax
from tests.driver.test_resume import no_plots

__all__ = ["no_plots", "scratch", "without_orbax"]

pytestmark = pytest.mark.cloud

SCORES = [float("nan"), 1, 5]  # so that the first best is written, and not copied
OPTIONS = {"keep": 2, "checkpoint_every": 1, "resume": True, "save_in_background": False}
WANTED = {"best": 2, "checkpoint": 2, "checkpoint-1": 1, "checkpoint-2": 2}


@pytest.mark.usefixtures("without_orbax")
def test_a_run_keeps_the_same_from_whatever_a_kill_can_leave(emulator, url):
    """Each request is atomic, so a kill leaves the bucket as it was after one of them.

    The last update has every step: a new best, two copies of it, and a deletion.
    """
    moments = {}

    def note(*_):
        objects = emulator.objects(url)
        saved = {x: json.loads(y) for x, y in objects.items() if x.endswith(_manifest.MANIFEST)}
        # Moments that differ only within a folder of arrays, which is not yet or no longer listed.
        arrays = frozenset(tuple(x.split("/")[:2]) for x in objects if "-arrays-" in x)
        if saved.get(f"checkpoint-1/{_manifest.MANIFEST}", {}).get("folder") or moments:
            moments[arrays, frozenset((x, y["folder"]) for x, y in saved.items())] = objects

    emulator.after = note
    run(url, SCORES, **OPTIONS | {"save_in_background": True})
    emulator.after = lambda *_: None
    assert len(moments) > 10
    for i, objects in enumerate(moments.values()):
        run(killed := emulator.upload(f"{url}-{i}", objects), SCORES, **OPTIONS)
        assert (held(killed), folders(killed)) == (WANTED, list(WANTED))
        keeping.assert_nothing_else(emulator.objects(killed))


@pytest.mark.parametrize(
    ("name", "skip"),
    [
        ("best", 0),
        ("best", 1),
        ("best", 3),
        ("checkpoint-1", 0),
        ("checkpoint-1", 1),
        ("checkpoint-0", 2),
    ],
    ids=["new best", "its commit", "next commit", "new copy", "its commit", "deletion"],
)
@pytest.mark.usefixtures("without_orbax")
def test_a_stale_job_neither_writes_nor_deletes(emulator, url, name, skip):
    """Its write of a manifest arrives after a job with the defaults has taken over and ended."""
    sprung, released, writes = threading.Event(), threading.Event(), itertools.count()

    def hook(method, asked):
        is_due = method == "POST" and asked.endswith(f"/{name}/{_manifest.MANIFEST}")
        if is_due and next(writes) == skip:
            sprung.set()
            released.wait(60)

    emulator.hook = hook
    with ThreadPoolExecutor() as pool:
        stale = pool.submit(run, url, SCORES, **OPTIONS)
        assert sprung.wait(60)
        run(url, SCORES, resume=True, keep_best=None)
        before = held(url), emulator.objects(url)
        released.set()
        with pytest.raises(FileExistsError):
            stale.result()
    assert held(url) == before[0]
    # A first claim cannot be fenced off. It names no arrays, and the next run deletes it.
    assert {x for x, _ in emulator.objects(url).items() - before[1].items()} <= (
        {f"{name}/{_manifest.MANIFEST}"} if skip == 0 else set()
    )


def test_arrays_are_uploaded_once_and_overwrite_sets_all_aside(emulator, url):
    uploads = []
    emulator.is_stalled = lambda x: x.path.startswith("/upload") and uploads.append(x.path)
    checkpoint.save(f"{url}/checkpoint-7", {"n": 7})
    run(url, [[0, 5], [0, -1]], checkpoint_every=1)
    assert keeping.updates_in(f"{url}/best") == [1, 0]
    uploads.clear()
    with pytest.raises(FileExistsError, match="checkpoint-7 is in the way"):
        run(url, [0, 1], keep=2, overwrite=True)
    run(url, [1, 0], overwrite=True)
    assert folders(url) == ["1.set-aside", "best", "checkpoint", "checkpoint-7"]
    assert held(f"{url}/1.set-aside") == {"best": [1, 0], "checkpoint": [1, 1]}
    assert keeping.updates_in(f"{url}/best") == 0
    arrays = [x for x in uploads if "ocdbt" in x]
    assert arrays and not [x for x in arrays if "best" in x]
