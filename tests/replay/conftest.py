import jax
import pytest

from benchmarks import _compilers
from jaxroll import debug


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("h100", marks=pytest.mark.gpu),
    ]
)
def assert_no_copy(request, default_code_generator):
    def check(fn, *args):
        args = args if request.param == "cpu" else _compilers.placed(request.param, args)
        jitted = jax.jit(fn, donate_argnums=0)
        temporaries = jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes
        assert temporaries < 0.01 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args[0]))
        debug.assert_in_place(jitted, *args)

    return check
