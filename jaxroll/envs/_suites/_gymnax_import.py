"""Importing gymnax without seaborn, which takes most of its time and only draws Pong."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Seaborn(ModuleType):
    """Stands in for seaborn within gymnax, and imports it on first use."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module("seaborn"), name)

    def withdraw(self) -> None:
        if sys.modules.get("seaborn") is self:
            del sys.modules["seaborn"]


def load() -> ModuleType:
    """Returns gymnax."""
    stand_in = _Seaborn("seaborn")
    if "gymnax" not in sys.modules:
        sys.modules.setdefault("seaborn", stand_in)
    try:
        return importlib.import_module("gymnax")
    finally:
        stand_in.withdraw()
