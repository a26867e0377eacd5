"""What a program would do on an H100 or a TPU v5e, read from the real compiler with no device.

These are counts, not times. A loop of unknown length counts as one pass and two tests, each of
which a GPU's host waits for. A conditional counts as one wait and its larger branch. A submission
is one call that the host makes to a GPU: a CUDA graph, or a kernel or copy outside any graph.
"""

import dataclasses
import importlib.util
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

# The public specifications of an H100 SXM, in the text format of XLA's GpuTargetConfigProto.
# Without the driver's version, XLA leaves most of what it can out of CUDA graphs.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  driver_version: "13.0.0"
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84929347584
  memory_bandwidth: 3352320000000
}
"""
# Without these, the TPU library looks up cloud metadata as it loads.
TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
# XLA can repair some scatters for this mode, at the cost of a sort. Without that, each scatter that
# does not suit the mode shows as a loop.
_DETERMINISTIC = {
    "xla_gpu_deterministic_ops": True,
    "xla_disable_hlo_passes": "scatter_determinism_expander",
}
CHIPS = ("h100", "v5e")

_NO_KERNEL = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-done"
)
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_OPERATION = re.compile(r"\s+(?:ROOT )?%\S+ = .*?[\]})] ([a-z][\w-]*)\(")
# XLA's runtime executes "thunks". Its dump nests them by indentation, under these labels.
_THUNK = re.compile(r"( *)(?:(\d+): (k\w+)|(condition|body|\w*branch\w*):)")
_THUNK_SOURCE = re.compile(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)')


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one call."""

    launches: int
    submissions: int  # only for a GPU
    waits: int
    cycles: int  # a TPU compiler's estimate, which leaves many operations out
    serial_scatters: int  # those that were turned into one loop pass for each index
    temporary_bytes: int


class _Instruction(NamedTuple):
    operation: str
    line: str

    def callee(self, role):
        return re.search(rf"{role}=%([\w.-]+)", self.line)[1]


def device(chip):
    """Returns the description of one such device."""
    if chip == "h100":
        _require("jax_cuda13_plugin", 'pip install -e ".[cuda-compiler]"')
        options = {"platform": "cuda", "target_config": _H100, "topology": "1x1x1"}
    else:
        _require("libtpu", 'pip install "jax[tpu]"')
        os.environ.update(TPU_ENVIRONMENT)
        options = {"platform": "tpu", "topology_name": "v5e:2x2"}
    return topologies.get_topology_desc(**options).devices[0]


def _require(module, command):
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(f"This compiler is not installed: {command}")


def placed(chip, tree):
    """Describes the arrays of `tree` as lying on that device."""
    sharding = jax.sharding.SingleDeviceSharding(device(chip))
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def compile_for(chip, function, *args, deterministic=False, compiler_options=None):
    """Compiles `function(*args)`, with its first argument donated, and notes its `submissions`."""
    jitted = jax.jit(function, donate_argnums=0, keep_unused=True)
    lowered = jitted.lower(*placed(chip, args))
    options = (_DETERMINISTIC if deterministic else {}) | (compiler_options or {})
    # Only XLA's dump tells which kernels it has put into CUDA graphs.
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile(options | ({"xla_dump_to": dump} if chip == "h100" else {}))
        compiled.submissions = _submissions(Path(dump), compiled.as_text()) if chip == "h100" else 0
    return compiled


def cost(compiled):
    """Counts what one call of a program from `compile_for` does."""
    total = count(compiled.as_text())
    return Cost(
        **{name: total[name] for name in ("launches", "waits", "cycles", "serial_scatters")},
        submissions=compiled.submissions,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def _submissions(dump, text):
    """Counts the CUDA graphs, and the thunks outside them, that one call of a program submits."""
    # A second file, which sorts last, is there only if CUDA graphs were made.
    sequence = max(dump.glob("*thunk_sequence*.txt"))
    [metadata] = dump.glob("*thunk_metadata.txt")
    sources = {int(number): name for name, number in _THUNK_SOURCE.findall(metadata.read_text())}
    lengths = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', text))

    def of_sequence(thunks):
        return sum(of_thunk(*thunk) for thunk in thunks)

    def of_thunk(number, kind, parts):
        if kind == "kWhile":
            test, body = (of_sequence(thunks) for _, _, thunks in parts)
            passes = lengths.get(sources[number])
            return body + 2 * test if passes is None else int(passes) * body
        if kind == "kConditional":
            return max(of_sequence(thunks) for _, _, thunks in parts)
        return of_sequence(parts) if kind == "kSequential" else 1

    return of_sequence(_thunks(sequence.read_text()))


def _thunks(text):
    """Parses a dump into `(number, kind, parts)`. Labels such as `body:` are parts too."""
    stack = [(-1, [])]
    for indent, number, kind, label in (
        x.groups() for x in map(_THUNK.match, text.split("\n")) if x
    ):
        # This label follows its loop at once, and is the only one that is not indented.
        depth = stack[-1][0] + 2 if label == "condition" else len(indent)
        while stack[-1][0] >= depth:
            stack.pop()
        parts = []
        stack[-1][1].append((number and int(number), kind, parts))
        stack.append((depth, parts))
    return stack[0][1]


def count(text):
    """Counts launches, waits, cycles and serial scatters in optimized HLO."""
    computations = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations["ENTRY" if header[1] else header[2]] = []
        elif operation := _OPERATION.match(line):
            current.append(_Instruction(operation[1], line))

    def of_computation(name):
        return sum(map(of_instruction, computations[name]), Counter())

    def of_instruction(x):
        if x.operation == "while":
            return of_loop(x)
        if x.operation == "call":
            return of_computation(x.callee("to_apply"))
        if x.operation == "conditional":
            names = re.search(r"(?:branch|true)_computations?=(.*?)(?:\}|, metadata|$)", x.line)[1]
            branches = map(of_computation, re.findall(r"%([\w.-]+)", names))
            return max(branches, key=lambda branch: branch["launches"]) + Counter(waits=1)
        if _NO_KERNEL.fullmatch(x.operation):
            return Counter()
        cycles = re.search(r'"estimated_cycles":"(\d+)"', x.line)
        return Counter(launches=1, cycles=int(cycles[1]) if cycles else 0)

    def of_loop(x):
        body, test = of_computation(x.callee("body")), x.callee("condition")
        serial = Counter(serial_scatters=bool(re.search(r'op_name="[^"]*/scatter[\w-]*"', x.line)))
        if (passes := _passes(x.line, computations[test])) is None:
            return body + serial + _times(2, of_computation(test) + Counter(waits=1))
        return _times(passes, body) + serial

    return of_computation("ENTRY")


def _times(factor, counts):
    return Counter({name: factor * value for name, value in counts.items()})


def _passes(line, test):
    """The length of a loop, or None if it is not known when it is compiled."""
    if noted := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(noted[1])
    # The TPU compiler makes no such note, but a scan's test only compares with a constant.
    work = {x.operation: x.line for x in test if x.operation != "get-tuple-element"}
    if sorted(work) == ["compare", "constant", "parameter"] and len(test) == 4:
        return int(re.search(r" constant\((\d+)\)", work["constant"])[1])
    return None
