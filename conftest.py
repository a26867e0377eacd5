"""Settings for tests and doctests: strict JAX, eight CPU devices, quick compilation."""

import gc
import importlib.metadata
import os

import jax
from hypothesis import HealthCheck, settings

# The examples and the README would write into the home folder. Subprocesses inherit this.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Lowering would note pytest's deep stack beside every operation. Errors keep their tracebacks.
jax.config.update("jax_traceback_in_locations_limit", 0)

# Tracing makes many small objects, and by default collecting garbage takes a tenth of the time.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "jaxroll",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jaxroll")


def pytest_configure(config):
    """Tests spend their time compiling, not running. Subprocesses inherit these flags."""
    if "XLA_FLAGS" in os.environ or config.option.markexpr == "default_compiler":
        return
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true"
    # The workers already fill the cores, so splitting one compilation over threads only adds work.
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    # XLA's older code generator for the CPU takes less than half as long. It is gone in 0.11.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
