"""The stored form of each state: the only place that ties stored names to private fields.

These names are format 1 and never change. When a state's fields change, change the right-hand
sides here so that they yield the same arrays as before.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxroll._core import moments, priority_tree
from jaxroll._core.count import Count
from jaxroll._core.state import State
from jaxroll._core.trees import PyTree
from jaxroll.collector import Collector
from jaxroll.envs import Env
from jaxroll.episodes import Episodes
from jaxroll.monitor import Monitor
from jaxroll.monitor._window import Windows
from jaxroll.normalizer import Normalizer
from jaxroll.replay import Replay
from jaxroll.replay._frames import Frames
from jaxroll.replay._layout import Layout
from jaxroll.reward_scaler import RewardScaler
from jaxroll.rollout import Rollout

Form = dict[str, PyTree]


@dataclasses.dataclass(frozen=True)
class Codec:
    """Converts between arrays in memory and a tree of stored arrays. This one changes nothing."""

    def shared_axes(self, ndim: int) -> int:
        """How many leading axes both sides have in common, and may be sharded along."""
        return ndim

    @property
    def can_cut(self) -> bool:
        """Whether slices along the shared axes convert on their own."""
        return True

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        """Returns what is stored."""
        return arrays[0]

    def decode(self, stored: PyTree) -> list[jax.Array]:
        """The inverse of `encode`."""
        return [stored]


@dataclasses.dataclass(frozen=True)
class _Rows(Codec):
    """Packed rows are stored as the leaves that they hold."""

    layout: Layout

    def shared_axes(self, ndim: int) -> int:
        return ndim - 1

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        return self.layout.unpack(tuple(arrays), arrays[0].shape[:-1])

    def decode(self, stored: PyTree) -> list[jax.Array]:
        first, example = jax.tree.leaves(stored)[0], jax.tree.leaves(self.layout.example())[0]
        return list(self.layout.pack(stored, first.shape[: first.ndim - example.ndim]))


@dataclasses.dataclass(frozen=True)
class _Forest(Codec):
    """Sum trees are stored as their `[T, N]` leaves."""

    length: int

    def shared_axes(self, ndim: int) -> int:
        return ndim - 1

    @property
    def can_cut(self) -> bool:
        return False

    def encode(self, arrays: list[jax.Array]) -> PyTree:
        return _over_runs(lambda x: priority_tree.leaves(x, self.length), arrays[0], 3)

    def decode(self, stored: PyTree) -> list[jax.Array]:
        return [_over_runs(priority_tree.build, stored, 2)]


@dataclasses.dataclass(frozen=True)
class Coded:
    """Leaves that are stored together, through a codec."""

    codec: Codec
    leaves: tuple[Any, ...]


def kind(state: State) -> str:
    """Returns the stored name of a state's type."""
    if type(state) not in _FORMS:
        raise TypeError(f"{type(state).__name__} has no stored form.")
    return _FORMS[type(state)][0]


def form(node: State | Count) -> Form:
    """Names the leaves of a state. It only rearranges them, so they need not be arrays."""
    if isinstance(node, Count):
        return {"high": node._high, "low": node._low}
    return _FORMS[type(node)][1](node)


def _over_runs(function: Callable[..., jax.Array], x: jax.Array, ndim: int) -> jax.Array:
    for _ in range(x.ndim - ndim):
        function = jax.vmap(function)
    return function(x)


def _rows(layout: Layout, blocks: tuple[Any, ...]) -> Coded | None:
    return Coded(_Rows(layout), blocks) if blocks else None


def _collector(col: Collector) -> Form:
    return {
        "obs": col._obs,
        "env_state": col._env_state,
        "carry": col._carry,
        "initial_carry": col._initial_carry,
        "env_index": col._index,
        "mismatches": col._mismatches,
    }


def _env(env: Env) -> Form:
    return {"params": env._params, "per_env": env._per_env}


def _episodes(batch: Episodes) -> Form:
    return {
        "obs": batch._obs,
        "steps": batch._steps,
        "mask": batch._mask,
        "length": batch._length,
        "complete": batch._complete,
        "mismatches": batch._mismatches,
    }


def _rollout(buf: Rollout) -> Form:
    names = ("value", "advantage", "target") if buf._estimates else ()
    return {
        "steps": buf._steps,
        "mask": buf._mask,
        "size": buf._size,
        "dropped": buf._dropped,
        **{name: getattr(buf, name) for name in names},
    }


def _windows(windows: Windows) -> Form:
    rows = windows.rows
    return {
        "return": rows.episode_return,
        "length": rows.length,
        "truncated": rows.truncated,
        "info": rows.info,
        "env": rows.env,
        "time": rows.tick,
        "head": windows.head,
        "size": windows.size,
    }


def _monitor(mon: Monitor) -> Form:
    return {
        "running_return": mon._return,
        "running_length": mon._length,
        "best_return": mon._best,
        "recent": _windows(mon._recent),
        "per_env": mon._per_env and _windows(mon._per_env),
        "episodes": mon._episodes,
        "undrained": mon._undrained,
        "lost": mon._lost,
        "time": mon._ticks,
    }


def _statistics(running: moments.Running) -> Form:
    return {
        "mean": moments.map_moments(lambda m: m.mean, running._moments),
        "mean_error": moments.map_moments(lambda m: m.mean_error, running._moments),
        "variance": moments.map_moments(lambda m: m.variance, running._moments),
        "variance_error": moments.map_moments(lambda m: m.variance_error, running._moments),
        "count": running._count,
        "refused": running._refused,
    }


def _reward_scaler(scaler: RewardScaler) -> Form:
    return {"running_return": scaler._return, **_statistics(scaler._statistics)}


def _frames(store: Frames) -> Form:
    return {
        "frames": _rows(store.frame, store.frames),
        "links": store.links,
        "starts": _rows(store.frame, store.starts),
        "start_times": store.start_times,
        "last_obs": store.newest,
        "last_link": store.link,
        "last_start": store.cursor,
        "num_starts": store.held,
        "lost": store.lost,
        "unstacked": store.unstacked,
        "head": store.head,
        "time": store.clock,
    }


def _replay(buf: Replay) -> Form:
    named = {
        "steps": _rows(buf._layout, buf._blocks),
        "head": buf._head,
        "size": buf._used,
        "laps": buf._laps,
        "compact": buf._frames and _frames(buf._frames),
    }
    if (priorities := buf._priorities) is not None:
        named["priority"] = {
            "values": Coded(_Forest(buf._length), (priorities.forest,)),
            "largest": priorities.largest,
            "exponent": priorities.exponent,
            "out_of_range": priorities.out_of_range,
            "not_finite": priorities.not_finite,
        }
    return named


_FORMS: dict[type, tuple[str, Callable[[Any], Form]]] = {
    Collector: ("Collector", _collector),
    Env: ("Env", _env),
    Episodes: ("Episodes", _episodes),
    Monitor: ("Monitor", _monitor),
    Normalizer: ("Normalizer", _statistics),
    Replay: ("Replay", _replay),
    RewardScaler: ("RewardScaler", _reward_scaler),
    Rollout: ("Rollout", _rollout),
}
