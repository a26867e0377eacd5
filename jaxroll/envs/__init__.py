"""Environments of any suite behind one interface, with termination and truncation told apart."""

from jaxroll.envs._env import Env, per_env
from jaxroll.envs._functions import from_functions
from jaxroll.envs._gymnax import from_gymnax, make
from jaxroll.envs._spaces import Box, Discrete

__all__ = ["Box", "Discrete", "Env", "from_functions", "from_gymnax", "make", "per_env"]
