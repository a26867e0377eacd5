"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str, user: str) -> ModuleType:
    """Imports an optional package, or says which extra `user` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"{user} needs the {extra} extra ({error}): pip install 'jaxroll[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
