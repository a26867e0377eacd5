from pathlib import Path

import jax

import jaxroll
from jaxroll._core import platforms


def test_forcing_reaches_a_function_that_is_already_compiled():
    side = jax.jit(lambda: platforms.choose(cpu=lambda: 0, tpu=lambda: 1, default=lambda: 2))
    found = []
    for platform in (None, "cuda", "tpu", None):
        with platforms.forced(platform):
            found.append(int(side()))
    assert found == [0, 2, 1, 0]


def test_no_other_module_asks_for_the_platform():
    sources = Path(jaxroll.__file__).parent.rglob("*.py")
    asking = [p.name for p in sources if "platform_dependent" in p.read_text(encoding="utf-8")]
    assert asking == ["platforms.py"]
