"""Settings for tests and doctests: strict JAX, eight CPU devices, quick compilation."""

import os

# Tests spend their time compiling, not running. Subprocesses inherit this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "jaxroll",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jaxroll")
