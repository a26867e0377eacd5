"""Takes a recipe from the docs, so that a test checks the very lines that users copy."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxroll

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(?:<!-- needs: (\w+) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MAX_LINES = 14


def recipe(page, name, **names):
    """Runs the one block of docs/`page` that defines the function `name`, and returns that.

    The block sees `jax`, `jnp`, jaxroll's modules and `names`.
    """
    blocks = BLOCK.finditer((ROOT / "docs" / page).read_text(encoding="utf-8"))
    [source] = [x[2] for x in blocks if re.search(rf"^def {name}\(", x[2], re.MULTILINE)]
    assert sum(bool(line.strip()) for line in source.splitlines()) <= MAX_LINES
    used = {x: getattr(jaxroll, x) for x in jaxroll.__all__ if x in source}
    namespace = {"jax": jax, "jnp": jnp, **used, **names}
    exec(source, namespace)
    return namespace[name]
