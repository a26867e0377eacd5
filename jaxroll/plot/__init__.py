"""Pictures of runs, as matplotlib axes and figures, and videos of episodes."""

from jaxroll.plot._compare import compare
from jaxroll.plot._learning import learning_curve
from jaxroll.plot._rollout import rollout
from jaxroll.plot._video import Video, video

__all__ = ["Video", "compare", "learning_curve", "rollout", "video"]
