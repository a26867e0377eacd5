import os
import threading
import uuid
from unittest import mock

import psutil
import pytest

collect_ignore = ["emulator.py"]  # It needs packages that the other tests do without.


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Starts the emulator. The clients look for credentials online, so there must be no network."""
    if [name for name, status in psutil.net_if_stats().items() if status.isup] != ["lo"]:
        pytest.fail("These tests need a network with only loopback: bash .ci/run cloud", False)
    from tests.cloud.emulator import Emulator

    with Emulator() as emulator:
        threading.Thread(target=emulator.serve_forever, daemon=True).start()
        settings = dict.fromkeys(
            ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], emulator.url
        )
        settings |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "none", "TENSORSTORE_GCS_BACKEND": "gcs"}
        settings |= {"FSSPEC_GCS_TOKEN": "anon", "TENSORSTORE_GCS_HTTP_VERSION": "v1"}
        # A client that looks for credentials finds none of this machine's, and asks the emulator.
        metadata = ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"]
        settings |= dict.fromkeys(metadata, emulator.url.removeprefix("http://"))
        settings |= {"CLOUDSDK_CONFIG": str(tmp_path_factory.mktemp("gcloud"))}
        settings |= {"GOOGLE_APPLICATION_CREDENTIALS": "", "GCSFS_NO_TELEMETRY": "1"}
        with (
            mock.patch.dict(os.environ, settings),
            mock.patch.dict("fsspec.config.conf", gcs={"token": "anon"}),
        ):
            yield emulator
        emulator.shutdown()


@pytest.fixture
def no_backoff(monkeypatch):
    """Has gcsfs retry at once. It waits for `min(random() + 2**tries, 32)` seconds."""
    monkeypatch.setattr("gcsfs.retry.random", mock.Mock(random=lambda: -100))


@pytest.fixture
def emulator(server):
    yield server
    server.reset()


@pytest.fixture
def url(emulator):
    """A new folder in the emulator's bucket."""
    return f"gs://runs/{uuid.uuid4().hex[:8]}"
