"""Storage that is silent, strict or of the wrong kind, and what a save costs."""

import collections
import itertools
import json
import os
import re
import subprocess
import sys
import time

import jax.numpy as jnp
import pytest

from jaxroll import checkpoint, logs
from jaxroll._io import buckets, paths
from jaxroll.checkpoint import _manifest, _parts
from tests.cloud.test_checkpoint import tree, value_at
from tests.driver.test_resume import count, crash_at, run

pytestmark = pytest.mark.cloud

LOG = b'#{"t_start": 0}\nr,l,t\n1,1,1\n'


def in_new_process(code, env):
    """TensorStore reads its timeout and its credentials once. Returns what the code prints."""
    start = "import jax.numpy as jnp; from jaxroll import checkpoint\n"
    done = subprocess.run(
        [sys.executable, "-c", start + code], env=env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def stall_once(emulator, kind_of):
    """Leaves the first request of each kind without an answer. Returns the count of each kind."""
    seen = collections.Counter()

    def is_stalled(request):
        seen[kind := kind_of(request)] += 1
        return kind is not None and seen[kind] == 1

    emulator.is_stalled = is_stalled
    return seen


@pytest.fixture
def impatient(monkeypatch, no_backoff):
    monkeypatch.setattr(buckets, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(buckets, "_SLOWEST_UPLOAD", 2**24)
    monkeypatch.setenv("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")


def test_a_request_without_an_answer_is_sent_again(emulator, url, impatient):
    def kind_of(request):
        if "gcsfs" in request.headers["User-Agent"]:
            return request.command, "alt=media" in request.path, "_METADATA" in request.path

    checkpoint.save(url, tree(1))
    seen = stall_once(emulator, kind_of)
    start = time.monotonic()
    checkpoint.save(url, tree(2))
    assert value_at(url) == 2
    assert time.monotonic() - start < 30  # so Orbax has used no client with its own timeout
    assert {method for method, *_ in filter(None, seen)} == {"GET", "POST", "DELETE"}


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_an_upload_that_stalls_half_way_is_sent_again(emulator, url, impatient):
    stall_once(emulator, lambda request: request.command)
    # Only a whole upload gets this answer. The emulator would be too slow to store it in time.
    emulator.hook = lambda *_: 403
    with pytest.raises(PermissionError):
        buckets.write(paths.locate(f"{url}/log"), bytes(2**24))  # more than the sockets hold


def test_lasting_silence_is_named(emulator, url, impatient):
    emulator.is_stalled = lambda request: True
    with pytest.raises(OSError, match=f"failed at {url}.*no answer"):
        value_at(url)


def test_tensorstore_sends_a_request_without_an_answer_again(emulator, url):
    def kind_of(request):
        is_restoring = b'"files"' in emulator.objects(url).get(_manifest.MANIFEST, b"")
        return is_restoring if "manifest.ocdbt?alt=media" in request.path else None

    seen = stall_once(emulator, kind_of)
    code = f"""
from jaxroll._io import buckets
buckets.PATIENCE_SECONDS = 1
checkpoint.save({url!r}, jnp.arange(3))
print(checkpoint.restore({url!r}, jnp.zeros(3, int)))
"""
    env = {name: x for name, x in os.environ.items() if "LOW_SPEED" not in name}
    assert in_new_process(code, env) == "[0 1 2]\n"
    assert min(seen[False], seen[True]) > 1


def test_a_policy_that_refuses_uploads_ends_a_save_wherever_it_begins(emulator, url):
    def refusing_after(allowed):
        uploads = itertools.count()
        return lambda method, _: 412 * (method == "POST" and next(uploads) >= allowed)

    checkpoint.save(url, tree(1))
    for allowed in itertools.count():
        emulator.hook = refusing_after(allowed)
        try:
            checkpoint.save(url, tree(2))
            break
        except PermissionError as error:
            assert re.search(f"{url}.*412.*policy", str(error))
        assert value_at(url) == 1
    assert allowed > 6


@pytest.mark.parametrize("where", [".lock", "progress.csv"])
def test_a_policy_that_refuses_uploads_ends_a_run(emulator, url, where, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    emulator.hook = lambda method, name: 412 * (method == "POST" and where in name)
    with pytest.raises(PermissionError, match=f"{url}/{where} .412.*policy"):
        run(url, count, {"n": 0}, num_updates=1)


def test_a_write_whose_every_answer_is_lost_ends(emulator, url, no_backoff):
    emulator.after = lambda *_: 503
    with pytest.raises(OSError, match="answers are being lost"):
        checkpoint.save(url, tree(1))


def test_credentials_that_tensorstore_cannot_read_are_named(emulator, url, tmp_path):
    checkpoint.save(url, jnp.ones(3))
    file = tmp_path / "application_default_credentials.json"
    file.write_text(json.dumps({"type": "external_account", "token_url": emulator.url}))
    code = f"""
for call in (checkpoint.restore, checkpoint.save):
    try:
        call({url!r}, jnp.zeros(3))
    except PermissionError as error:
        print(error)
"""
    env = os.environ | {"CLOUDSDK_CONFIG": str(tmp_path)}
    del env["GOOGLE_AUTH_TOKEN_FOR_TESTING"]
    lines = in_new_process(code, env).splitlines()
    assert [str(file) in x and "service account's key" in x for x in lines] == [True, True]
    assert checkpoint.restore(url, jnp.zeros(3)).tolist() == [1, 1, 1]


def test_a_denial_names_the_credentials_file_and_the_rights(emulator, url, monkeypatch):
    """gcsfs goes on as an anonymous user if it cannot read the file."""
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "broken.json")
    emulator.hook = lambda *_: 401
    with pytest.raises(PermissionError, match=r"with broken\.json.*needs storage\.objects\.list"):
        value_at(url)


@pytest.mark.parametrize(("status", "where"), [(400, "ocdbt"), (503, "_METADATA")])
def test_a_read_that_fails_is_not_called_damage(emulator, url, no_backoff, status, where):
    checkpoint.save(url, tree(1))
    emulator.hook = lambda _, name: status * (where in name)
    with pytest.raises(OSError, match="Cloud Storage failed"):
        value_at(url)


def test_a_log_that_cannot_be_looked_up_is_not_left_out(emulator, url, no_backoff):
    emulator.upload(url, {"0.monitor.csv": LOG, "1.monitor.csv": LOG})
    emulator.hook = lambda _, name: 503 * ("1.monitor" in name)
    with pytest.raises(OSError, match="Cloud Storage failed"):
        logs.load_results(url)


def test_rights_on_one_folder_are_enough(emulator, url):
    emulator.hook = lambda _, name: 403 * (not f"gs://runs/{name}".startswith(f"{url}/"))
    emulator.upload(url, {"other.monitor.csv": LOG})
    assert len(logs.load_runs(url)) == 1  # which looks for a run in the folder above, too
    options = {"resume": True, "labels": {"lr": 1}}
    run(url, count, {"n": jnp.zeros((), int)}, num_updates=2, **options)
    run(url, count, {"n": jnp.zeros((), int)}, num_updates=4, **options)
    assert logs.load_progress(url)["n"].tolist() == [0, 1, 2, 3]
    run(url, count, {"n": 7}, num_updates=1, overwrite=True)
    assert logs.load_progress(url)["n"].tolist() == [7]
    with pytest.raises(ValueError, match="not a jaxroll checkpoint"):
        checkpoint.save(url, tree(1))
    with pytest.raises(PermissionError, match=r"storage\.objects\.list"):
        run(f"{url}-other", count, {"n": 0}, callback=crash_at(0))


def test_a_zonal_bucket_is_refused_before_any_write(emulator, url):
    emulator.location_type = "zone"
    emulator.hook = lambda _, name: 403 * (not f"gs://runs/{name}".startswith(f"{url}/"))
    with pytest.raises(ValueError, match=r"zonal bucket.*Use a regional"):
        checkpoint.save(url, tree(1))
    with pytest.raises(ValueError, match="zonal bucket"):
        run(url, count, {"n": 0}, callback=crash_at(0))
    assert not emulator.objects(url)


def test_a_listing_is_read_to_its_last_page(emulator, url):
    emulator.page_size = 2
    checkpoint.save(url, tree(1))
    files = json.loads(emulator.objects(url)[_manifest.MANIFEST])["files"]
    assert (value_at(url), len(files)) == (1, len(emulator.objects(url)) - 1)


def test_a_save_takes_under_ten_requests_for_each_64_mib(emulator, url, monkeypatch):
    """Here 16 KiB stand for 64 MiB. The count includes deleting the checkpoint before."""
    monkeypatch.setattr(_parts, "_PART_BYTES", 2**14)
    array = jnp.arange(32 * 2**12, dtype="float32")
    checkpoint.save(url, array)
    requests = []
    emulator.hook = lambda *request: requests.append(request)
    checkpoint.save(url, -array)
    assert 32 < len(requests) < 32 * 10
    assert (checkpoint.restore(url, array) == -array).all()
