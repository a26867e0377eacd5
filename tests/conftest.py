import shutil
import signal
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_not_ignored():
    """A shell starts background jobs with SIGINT ignored, and the driver respects that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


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
