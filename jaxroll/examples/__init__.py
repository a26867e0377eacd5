"""Agents written on the public API. Run one as `python -m jaxroll.examples.ppo --help`.

Their flags are stable. Their Python names are not: copy an example with `_experiment.py`, and
remove `jaxroll.examples.` from the imports of the copy.
"""
