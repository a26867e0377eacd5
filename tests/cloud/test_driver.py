"""Runs whose `out` is in a bucket."""

import json
import sys
import tempfile

import chex
import pytest

from jaxroll import checkpoint, logs
from jaxroll._cli import main
from jaxroll._io import buckets, paths, stores
from jaxroll.checkpoint import _background, _manifest
from tests.driver import resumable, test_sweeps
from tests.driver.test_resume import Crash, assert_same_logs, count, crash_at, run

pytestmark = pytest.mark.cloud

MANIFEST = f"checkpoint/{_manifest.MANIFEST}"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def saved(url):
    return checkpoint.restore(f"{url}/checkpoint", {"n": 0})["n"]


def test_a_run_resumes_from_whatever_a_kill_can_leave(emulator, url, tmp_path, monkeypatch):
    """Each request is atomic, so a kill leaves the bucket as it was after one of them."""
    monkeypatch.setattr("jaxroll.driver._out._logs.Logs.plot", lambda self: None)
    options = {"num_updates": 12, "evaluate": resumable.evaluate, "evaluate_every": 4}
    options |= {"labels": {"lr": 0.5}}
    whole = run(tmp_path / "whole", **options)
    moments = {}

    def note(*_):
        objects = emulator.objects(url)
        manifest = json.loads(objects.get(MANIFEST, "{}"))
        logged = frozenset(x for x in objects.items() if not x[0].startswith("checkpoint/"))
        moments[manifest.get("folder"), logged] = objects  # test_checkpoint.py takes the others

    emulator.after = note
    run(url, checkpoint_every=6, **options)
    emulator.after = lambda *_: None
    assert len(moments) >= 9
    for i, objects in enumerate(moments.values()):
        resumed = run(killed := emulator.upload(f"{url}-{i}", objects), resume=True, **options)
        chex.assert_trees_all_equal(resumed.state, whole.state)
        assert_same_logs(killed, tmp_path / "whole")


def test_logs_are_uploaded_as_the_run_goes(url, monkeypatch, scratch):
    def rows(result):
        _background.wait()
        seen.append(len(logs.load_progress(url)))

    seen = []
    monkeypatch.setattr("jaxroll.driver._out._bucket._UPLOAD_SECONDS", 0)
    monkeypatch.setattr("jaxroll.driver._out._bucket._UPLOAD_SHARE", 1e9)
    run(url, count, {"n": 0}, chunk_size=10, callback=rows)
    assert seen == [10, 20, 30]
    assert not list(scratch.iterdir())


def test_the_readers_and_the_command_line(emulator, url, tmp_path, capsys):
    options = {"labels": {"lr": test_sweeps.RATES}, "outputs": ["csv", "jsonl", "tensorboard"]}
    # No checkpoint, since its files have random names and the two folders are compared.
    for out in (f"{url}/a b é", tmp_path / "a b é"):
        test_sweeps.sweep(out, checkpoint_every=False, **options)
    names = {x.relative_to(tmp_path).as_posix() for x in tmp_path.glob("a*/**/*") if x.is_file()}
    assert {x.partition("tfevents")[0] for x in emulator.objects(url)} == {
        x.partition("tfevents")[0] for x in names
    }
    assert list(logs.load_runs(url)) == list(logs.load_runs(tmp_path))
    assert logs.load_progress(f"{url}/a b é").equals(logs.load_progress(tmp_path / "a b é"))
    (file, *_) = logs.get_monitor_files(f"{url}/a b é")
    assert set(logs.load_results(file)["r"]) == {59}
    assert test_sweeps.curves(test_sweeps.drawn(url)) == {"lr=0.0003": {22}, "lr=0.001": {60}}

    assert main(["summary", url, "--y", "eval/return"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == ["0.001", "2", "61"]
    assert main(["plot", url, "-o", f"{url}/curve.svg"]) == 0
    assert b"lr=0.001" in emulator.objects(url)["curve.svg"]
    assert main(["summary", f"{url}/absent"]) == 1
    assert "absent" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"Only driver\.run"):
        logs.Logger(url)


def test_overwrite_moves_the_old_run_aside_whole(emulator, url):
    run(url, count, {"n": 0}, checkpoint_every=100, labels={"lr": 1})
    run(url, count, {"n": 100}, overwrite=True, num_updates=2)
    assert saved(f"{url}/1.set-aside") == len(logs.load_progress(f"{url}/1.set-aside")) == 30
    assert logs.load_progress(url).to_dict("list") == {"step": [1, 2], "n": [100, 101]}
    assert saved(url) == 102
    run(url, count, {"n": 0}, overwrite=True, checkpoint_every=False)
    assert saved(f"{url}/2.set-aside") == 102
    with pytest.raises(FileNotFoundError):
        saved(url)


def test_a_stale_job_cannot_damage_a_run_that_was_moved_aside(url, monkeypatch):
    def stalled(function, items, original=buckets.for_each):
        monkeypatch.setattr(buckets, "for_each", original)
        run(url, count, {"n": 200}, overwrite=True)
        original(function, items)

    run(url, count, {"n": 0})
    monkeypatch.setattr(buckets, "for_each", stalled)
    with pytest.raises(OSError):
        run(url, count, {"n": 100}, overwrite=True)
    assert [logs.load_progress(x)["n"][0] for x in (f"{url}/1.set-aside", url)] == [0, 200]


def test_the_top_of_a_bucket_may_hold_a_run(emulator):
    run("gs://runs", resume=True, labels={"lr": 1})
    assert logs.load_progress("gs://runs/")["lr"].tolist() == [1] * 30
    assert str(stores.at(paths.locate("gs://runs")).parent()) == "gs://runs"


def test_a_job_that_is_refused_leaves_the_running_one_alone(url):
    def second_job(result):
        with pytest.raises(FileExistsError, match="resume=True"):
            run(url, count, {"n": 0}, checkpoint_every=10)
        with pytest.raises(ValueError, match="same labels"):
            run(url, count, {"n": 0}, resume=True, labels={"lr": 2})
        with pytest.raises(TypeError, match="pair"):
            run(url, lambda state, _: state, {"n": 0}, overwrite=True)

    options = {"checkpoint_every": 15, "chunk_size": 15, "labels": {"lr": 1}}
    run(url, count, {"n": 0}, callback=second_job, **options)
    assert saved(url) == 30
    with pytest.raises(FileExistsError, match="checkpoint of an earlier run"):
        run(url, count, {"n": 0})
    with pytest.raises(FileExistsError, match="logs of an earlier run"):
        run(url, count, {"n": 0}, checkpoint_every=False)


@pytest.mark.parametrize(("status", "method"), [(401, ""), (403, ""), (403, "POST")])
@pytest.mark.parametrize("resume", [False, True])
def test_without_access_nothing_is_trained(emulator, url, status, method, resume):
    emulator.hook = lambda asked, _: status * (method in asked)
    with pytest.raises(PermissionError, match=f"No access to {url}.*gcloud auth"):
        run(url, count, {"n": 0}, resume=resume, callback=crash_at(0))


@pytest.mark.parametrize("read", [logs.load_results, logs.load_runs, logs.load_progress])
def test_without_access_logs_are_not_called_absent(emulator, url, read):
    emulator.hook = lambda *_: 401
    with pytest.raises(PermissionError, match="No access"):
        read(url)


def test_a_missing_extra_or_bucket_is_named(url, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no such bucket"):
        run("gs://absent/run", count, {"n": 0}, callback=crash_at(0))
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"jaxroll\[gcs\]"):
        run(url, lambda *_: pytest.fail("traced"), {"n": 0})


def test_a_lasting_error_keeps_the_state_and_the_logs(emulator, url, no_backoff, scratch):
    def outage(result):
        if result.num_updates == 15:
            _background.wait()
            emulator.hook = lambda *_: 503

    options = {"checkpoint_every": 10, "chunk_size": 5, "resume": True, "save_in_background": True}
    with pytest.raises(OSError, match="Cloud Storage failed") as caught:
        run(url, count, {"n": 0}, callback=outage, **options)
    assert caught.value.result.state["n"] >= 20
    (kept,) = scratch.glob("jaxroll-*")
    assert str(kept) in "".join(caught.value.__notes__)
    assert len(logs.load_progress(kept)) >= 20

    emulator.hook = lambda *_: None
    assert saved(url) == 10
    run(url, count, {"n": 0}, **options)
    assert logs.load_progress(url)["n"].tolist() == list(range(30))


def test_after_a_crash_the_logs_are_in_the_bucket(url, scratch):
    with pytest.raises(Crash):
        run(url, count, {"n": 0}, chunk_size=5, callback=crash_at(15))
    assert len(logs.load_progress(url)) == 15
    assert not list(scratch.iterdir())
