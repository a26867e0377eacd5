"""Pictures of runs. Each function draws on matplotlib axes and returns them."""

from jaxroll.plot._learning import learning_curve
from jaxroll.plot._rollout import rollout

__all__ = ["learning_curve", "rollout"]
