"""Compiling for a TPU without one. Needs `jax[tpu]`; run with `unshare -n pytest -m tpu tests/tpu`.

Nothing here runs until a test asks for the `tpu` fixture.
"""

import importlib.util
import math
import os

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks._compilers import TPU_ENVIRONMENT

ENVIRONMENT = {"JAX_PLATFORMS": "cpu", **TPU_ENVIRONMENT}


class Compiler:
    """The TPU compiler, for devices that exist only as descriptions."""

    def mesh(self, chips=1, *, topology="v5e:2x2", axis_name="d"):
        """A mesh with one automatic axis, over the first chips of a topology."""
        from jax.experimental import topologies

        devices = topologies.get_topology_desc(platform="tpu", topology_name=topology).devices
        return Mesh(np.array(devices[:chips]), (axis_name,))

    def place(self, tree, mesh, specs=None):
        """Describes `tree` as lying on `mesh`, by `specs` (a prefix of it) or else replicated."""

        def leaves(spec, subtree):
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), subtree
            )

        return jax.tree.map(leaves, P() if specs is None else specs, tree)

    def compile(self, fn, *args):
        """Compiles `fn` for placed arguments, donating the first."""
        return jax.jit(fn, donate_argnums=0).lower(*args).compile()

    def stored_share(self, compiled, data, chips=1):
        """The bytes of `data`, over those of the arguments and temporaries on all chips."""
        memory = compiled.memory_analysis()
        stored = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(data))
        return stored / (chips * (memory.argument_size_in_bytes + memory.temp_size_in_bytes))


@pytest.fixture(scope="session")
def tpu():
    if importlib.util.find_spec("libtpu") is None:
        pytest.fail('These tests need the TPU compiler: pip install "jax[tpu]".')
    if wrong := [f"{k}={v}" for k, v in ENVIRONMENT.items() if os.environ.get(k) != v]:
        pytest.fail(f"Set {' '.join(wrong)} before starting pytest.")
    return Compiler()
