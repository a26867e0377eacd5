"""Saving and restoring any tree of states, parameters and keys, through Orbax."""

from jaxroll.checkpoint._api import restore, save

__all__ = ["restore", "save"]
