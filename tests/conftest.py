import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxroll._core import platforms
from tests import loopback


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_not_ignored():
    """A shell starts background jobs with SIGINT ignored, and the driver respects that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True, scope="module")
def room_for_compiled_programs():
    """Each cached program holds memory maps. At Linux's limit of 65,530, XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def quick_gc():
    """Has `gc.collect` skip what earlier tests left in JAX's caches, which takes seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=[None, "cuda"], ids=["cpu", "accelerator"])
def both_sides(request):
    """Runs a test as it is, and again with the code for accelerators forced onto the CPU."""
    with platforms.forced(request.param):
        yield


@pytest.fixture(params=[None, "cuda", "tpu"], ids=["cpu", "gpu", "tpu"])
def three_sides(request):
    """`both_sides`, for code in which a TPU has a side of its own."""
    with platforms.forced(request.param):
        yield


@pytest.fixture
def default_code_generator(monkeypatch):
    """For tests of what the compiler copies: `lower().compile()` uses the generator users get."""
    name, original = "xla_cpu_use_fusion_emitters", jax.stages.Lowered.compile

    def compile_(lowered, options=None):
        return original(lowered, {name: True, **(options or {})})

    if name in os.environ.get("XLA_FLAGS", ""):
        monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)


@pytest.fixture
def loopback_only():
    """The prefix that runs a command in a network namespace with nothing but loopback."""
    hold = [sys.executable, "-P", loopback.__file__, "sh", "-c", "echo up; read line"]
    if sys.platform != "linux":
        pytest.fail("Tests with several processes need Linux's network namespaces.", pytrace=False)
    ordinary_user = os.geteuid() != 0
    command = ["unshare", "--net", *["--map-root-user"] * ordinary_user]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, *hold], text=True, **pipes) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.fail(
                "Tests with several processes need a network namespace (see CONTRIBUTING.md).\n"
                + holder.stderr.read(),
                pytrace=False,
            )
        as_its_root = ["--user", "--preserve-credentials"] * ordinary_user
        yield ["nsenter", f"--target={holder.pid}", "--net", *as_its_root]


@pytest.fixture
def default_promotion():
    """The benchmarks and their peers are ordinary programs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
