import shutil
import signal
import subprocess
import sys

import jax
import pytest

from jaxroll._core import platforms


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_not_ignored():
    """A shell starts background jobs with SIGINT ignored, and the driver respects that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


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
def loopback_only():
    """The prefix that runs a command in a network namespace with nothing but loopback."""
    bring_up = (
        "import fcntl, socket, struct, sys;"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"
        "print('up', flush=True); sys.stdin.read()"
    )
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    command = ["unshare", "-n", sys.executable, "-c", bring_up]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"up\n":
            pytest.skip("may not make a network namespace")
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@pytest.fixture
def default_promotion():
    """The benchmarks and their peers are ordinary programs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
