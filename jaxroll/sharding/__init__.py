"""Splitting states over devices, along the environment axis.

Each device holds some environments with their steps, and a copy of everything else.
"""

from jaxroll.sharding._api import create, data_parallel, specs

__all__ = ["create", "data_parallel", "specs"]
