"""Statistics of methods across tasks, with intervals, from the table of `logs.load_scores`."""

from jaxroll.compare._statistics import aggregate, improvement

__all__ = ["aggregate", "improvement"]
