"""Pictures of runs. Each function returns the matplotlib axes or figure that it drew."""

from jaxroll.plot._compare import compare
from jaxroll.plot._learning import learning_curve
from jaxroll.plot._rollout import rollout

__all__ = ["compare", "learning_curve", "rollout"]
