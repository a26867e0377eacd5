"""Saving and restoring any tree of states, parameters and keys, through Orbax."""

from jaxroll.checkpoint._api import describe, restore, save

__all__ = ["describe", "restore", "save"]
