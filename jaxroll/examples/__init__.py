"""Agents written on the public API. Run one as `python -m jaxroll.examples.ppo --help`.

Their flags are stable. Their Python names are there to be read and copied, not imported.
"""
