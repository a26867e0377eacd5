"""Pictures of runs. Each function draws on matplotlib axes and returns them."""

from jaxroll.plot._learning import learning_curve
from jaxroll.plot._rollout import rollout
from jaxroll.plot._video import Video, video

__all__ = ["Video", "learning_curve", "rollout", "video"]
