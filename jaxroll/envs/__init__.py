"""Environments of any suite behind one interface, with termination and truncation told apart."""

from jaxroll.envs._brax import from_brax
from jaxroll.envs._craftax import from_craftax
from jaxroll.envs._env import Env, per_env
from jaxroll.envs._functions import from_functions
from jaxroll.envs._gymnasium import from_gymnasium
from jaxroll.envs._gymnax import from_gymnax, make
from jaxroll.envs._jumanji import from_jumanji
from jaxroll.envs._spaces import Box, Discrete

__all__ = [
    "Box",
    "Discrete",
    "Env",
    "from_brax",
    "from_craftax",
    "from_functions",
    "from_gymnasium",
    "from_gymnax",
    "from_jumanji",
    "make",
    "per_env",
]
