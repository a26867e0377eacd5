"""The one place where code for a CPU and code for an accelerator part ways.

A CPU runs a small loop as native code, and pays for arithmetic. An accelerator launches several
kernels for each pass of a loop, and its host waits for every test of a loop of unknown length.
"""

from collections.abc import Callable
from typing import Any

import jax

# `with forced("cuda"):` takes that platform's side wherever the program runs. It is for tests.
forced = jax.make_user_context(None)


def choose(
    *args: Any,
    default: Callable[..., Any],
    cpu: Callable[..., Any] | None = None,
    tpu: Callable[..., Any] | None = None,
) -> Any:
    """Calls the function for the platform that the program is compiled for. All are traced."""
    special = {name: side for name, side in (("cpu", cpu), ("tpu", tpu)) if side is not None}
    if forced.value is not None:
        return special.get(forced.value, default)(*args)
    return jax.lax.platform_dependent(*args, default=default, **special)
