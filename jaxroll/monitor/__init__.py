"""Episode returns and lengths, measured inside compiled code."""

from jaxroll.monitor._monitor import Monitor, abandon, init
from jaxroll.monitor._reading import clear, drain, per_env, recent, summary
from jaxroll.monitor._recording import add, extend
from jaxroll.monitor._records import Records

__all__ = [
    "Monitor",
    "Records",
    "abandon",
    "add",
    "clear",
    "drain",
    "extend",
    "init",
    "per_env",
    "recent",
    "summary",
]
