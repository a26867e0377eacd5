"""The base of all states, and all that other modules may ask of a state.

A state's hooks start with an underscore, which leaves every plain name free for a user's fields.
Other modules reach the hooks through the functions at the end of this file.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from flax import struct
from jax.tree_util import GetAttrKey, KeyPath

from jaxroll._core import checks, display, trees
from jaxroll._core.codecs import ABSENT
from jaxroll._core.trees import PyTree, nbytes


def field(*, env_axis: int | None = None, static: bool = False, **options: Any) -> Any:
    """Declares a field of a `State`. One without this is a pytree that all devices share.

    Args:
        env_axis: The axis of each leaf that runs over environments, and is split between devices.
            Count it from the end, as in `-1`, if `vmap` may put an axis of runs in front. Leave it
            out for a field that holds states: they declare their own.
        static: The field is a hashable setting, fixed at compile time, and not a pytree of arrays.
        **options: For `dataclasses.field`, such as `default`.
    """
    metadata = dict(options.pop("metadata", None) or {})
    if env_axis is not None:
        if static:
            raise ValueError("A static field holds no arrays, so it has no env_axis.")
        metadata["env_axis"] = checks.size("env_axis", env_axis, minimum=None)
    return struct.field(pytree_node=not static, metadata=metadata, **options)


def newer(absent: Any, **options: Any) -> Any:
    """Declares a field that older checkpoints lack, and whose leaves they restore as `absent`."""
    return field(metadata={ABSENT: absent}, **options)


def shared() -> Any:
    """Declares a field that no device splits, even if there are states in it."""
    return struct.field(metadata={"env_axis": None})


@dataclass_transform(field_specifiers=(field, newer, shared))
class State(struct.PyTreeNode, repr=False):
    """An immutable dataclass and pytree that is sharded, checked, checkpointed and displayed.

    Subclass it, declare fields with `jaxroll.field`, and update with `state.replace(...)`. States
    may hold other states. Read the number of environments from an array's shape and never store
    it: under `sharding.data_parallel`, each device sees only its own environments.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxroll
        >>> class Visits(jaxroll.State):
        ...     counts: jax.Array = jaxroll.field(env_axis=0)
        ...     limit: int = jaxroll.field(static=True)
        ...
        ...     def faults(self):
        ...         return {"counts are past the limit": self.counts > self.limit}
        >>> Visits(jnp.zeros(8, jnp.int32), limit=100)
        Visits(limit=100; counts: int32[8]; 32 B)
    """

    _batched = True  # A state made with `num_envs=None` has False here, and is not split.

    def __init_subclass__(cls, **options: Any) -> None:
        if "faults" in cls.__annotations__:
            raise TypeError(f"{cls.__name__}.faults is a method of State: rename the field.")
        super().__init_subclass__(**{"repr": False, **options})
        cls.replace = _replace  # type: ignore[method-assign]

    def faults(self) -> dict[str, Any]:
        """Returns what `jaxroll.check` reports: bools or counts of any shape, by description.

        Each description is printed after its total. States within this one report their own.
        """
        return {}

    def _settings(self) -> dict[str, Any]:
        """The JSON values that fix the structure. A checkpoint must have the same."""
        static = (f.name for f in dataclasses.fields(self) if f.name not in _children(self))
        values = {name: _to_json(getattr(self, name)) for name in static}
        return {name: value for name, value in values.items() if value is not NotImplemented}

    def _stored(self) -> dict[str, PyTree]:
        """Every leaf, under its name in a checkpoint. Released names never change.

        It only rearranges the leaves, which need not be arrays. A `Coded` converts some of them.
        """
        return _children(self)

    def _retired(self) -> tuple[str, ...]:
        """The names that older checkpoints have for this state, and that nothing reads any more."""
        return ()

    def _upgraded(self) -> Self:
        """This state, just read from an older checkpoint, with its `newer` fields worked out."""
        return self

    def _as_saved(self, settings: dict[str, Any]) -> Self:
        """A state of the shapes that a checkpoint has, where `_converted` can undo its settings."""
        return self

    def _converted(self, settings: dict[str, Any]) -> Self:
        """This state, just read in the form of `_as_saved`, with the settings that are wanted."""
        return self

    def _contents(self) -> dict[str, PyTree]:
        """The arrays to display, or descriptions of them, by name."""
        return {name.lstrip("_"): value for name, value in _children(self).items()}

    def _fill(self) -> tuple[Any, int] | None:
        """The size and the capacity, to display."""
        return None

    def _storage(self) -> list[jax.Array]:
        """The arrays that an update must change in place, and never copy."""
        return []

    def _run_axes(self) -> int:
        """How many axes `vmap` has put before the state's own."""
        return 0

    def _device(self) -> Any:
        """The one device that the state must stay on, if it has one."""
        return None

    def _end_episodes(self) -> Self:
        """This state once all its environments have been reset, though no step says so."""
        return self

    def _for_devices(self, devices: int) -> Self:
        """This state with whatever it needs to be split between devices."""
        inner = {name: for_devices(value, devices) for name, value in _unmarked(self).items()}
        return dataclasses.replace(self, **inner)

    def _split_problem(self, devices: int) -> str | None:
        """Why this state's own fields cannot be split between so many devices, if they cannot."""
        for name, axes in _marked_axes(self).items():
            leaves = jax.tree.leaves(getattr(self, name))
            for x, axis in zip(leaves, jax.tree.leaves(axes), strict=True):
                size = x.shape[axis]
                if size % devices:
                    source = "" if name[0] == "_" else f" That is axis {axis} of {name}."
                    return f"num_envs={size} does not divide among {devices} devices.{source}"
        return None

    def _title(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in self._settings().items() if v is not None)

    def __repr__(self) -> str:
        arrays = _as_arrays(self)
        if arrays is None:
            return f"{type(self).__name__}({', '.join(map(repr, jax.tree.leaves(self)))})"
        return display.line(type(self).__name__, self._title(), _shown(arrays), nbytes(arrays))

    def _repr_html_(self) -> str | None:
        arrays = _as_arrays(self)
        if arrays is None:
            return None
        heading = f"{type(self).__name__}({self._title()})"
        return display.table(heading, _shown(arrays), nbytes(arrays), self._fill())


def is_state(x: Any) -> bool:
    """Tells whether `x` is a state. Meant for `is_leaf=`."""
    return isinstance(x, State)


def find(tree: PyTree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, State]]:
    """Yields every state in `tree` with its path, each before the states within it."""
    for place, state in _outermost(tree, path):
        yield place, state
        for name, value in _children(state).items():
            yield from find(value, (*place, GetAttrKey(name.lstrip("_"))))


def label(path: KeyPath, state: State) -> str:
    """Names a state for a message, as in `Replay at ['buffer']`."""
    return type(state).__name__ + (f" at {jax.tree_util.keystr(path)}" if path else "")


def outline(tree: PyTree) -> str:
    """Shows a tree's structure, with each state as its name and settings and each array as `*`."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=is_state)

    def show(node: Any) -> str:
        if not is_state(node):
            return "*"
        public = {k: v for k, v in _children(node).items() if not k.startswith("_")}
        inner = (f"{name}={outline(value)}" for name, value in public.items())
        return f"{type(node).__name__}({', '.join(filter(None, (node._title(), *inner)))})"

    names = map(show, nodes)
    return re.sub(r"\*", lambda _: next(names, "*"), str(structure))


# These call the hooks of the same names.
settings: Callable[[State], dict[str, Any]] = operator.methodcaller("_settings")
stored: Callable[[State], dict[str, PyTree]] = operator.methodcaller("_stored")
retired: Callable[[State], tuple[str, ...]] = operator.methodcaller("_retired")
storage: Callable[[State], list[jax.Array]] = operator.methodcaller("_storage")
device: Callable[[State], Any] = operator.methodcaller("_device")


def check_single(name: str, state: State, hint: str = "") -> None:
    """Refuses a batch of states, such as `vmap` returns."""
    if state._run_axes():
        kind = type(state).__name__
        raise ValueError(f"{name} is a batch of {kind} states: use it under jax.vmap.{hint}")


def follows_episodes(x: Any) -> bool:
    """Tells whether `x` is a state that `end_episodes` changes. Meant for `is_leaf=`."""
    return is_state(x) and type(x)._end_episodes is not State._end_episodes


def end_episodes(state: State) -> State:
    """See `State._end_episodes`. This also takes a vmapped batch of states."""
    return trees.vmap(type(state)._end_episodes, state._run_axes())(state)


def has_upgrade(x: Any) -> bool:
    """Tells whether `x` is a state that `upgraded` changes. Meant for `is_leaf=`."""
    return is_state(x) and type(x)._upgraded is not State._upgraded


def upgraded(state: State) -> State:
    """See `State._upgraded`. This also takes a vmapped batch of states."""
    return trees.vmap(type(state)._upgraded, state._run_axes())(state)


def converts(x: Any) -> bool:
    """Tells whether `x` is a state that restores from other settings. Meant for `is_leaf=`."""
    return is_state(x) and type(x)._converted is not State._converted


def as_saved(state: State, settings: dict[str, Any]) -> State:
    """See `State._as_saved`. This also takes a vmapped batch of states."""
    return trees.vmap(lambda x: x._as_saved(settings), state._run_axes())(state)


def converted(state: State, settings: dict[str, Any]) -> State:
    """See `State._converted`. This also takes a vmapped batch of states."""
    return trees.vmap(lambda x: x._converted(settings), state._run_axes())(state)


def env_axes(tree: PyTree) -> PyTree:
    """Replaces each leaf by its environment axis, or by -1 if it has none."""

    def of_node(node: Any) -> PyTree:
        if not is_state(node):
            return -1
        inner = {name: env_axes(value) for name, value in _unmarked(node).items()}
        none = jax.tree.map(lambda _: -1, _children(node))
        return dataclasses.replace(node, **(none | inner | _marked_axes(node)))

    return jax.tree.map(of_node, tree, is_leaf=is_state)


def for_devices(tree: PyTree, devices: int) -> PyTree:
    """Gives each state whatever it needs to be split between so many devices."""
    return jax.tree.map(
        lambda node: node._for_devices(devices) if is_state(node) else node, tree, is_leaf=is_state
    )


def check_split(tree: PyTree, devices: int, path: KeyPath = ()) -> None:
    """Raises unless every state can be split evenly between so many devices."""
    for place, state in _outermost(tree, path):
        problem = state._split_problem(devices)
        if problem:
            raise ValueError(f"{label(place, state)}: {problem}")
        for name, value in _unmarked(state).items():
            check_split(value, devices, (*place, GetAttrKey(name)))


def _replace(self: Any, **changes: Any) -> Any:
    """Returns a copy with these fields changed."""
    for name in changes.keys() - self.__dataclass_fields__.keys():
        if isinstance(getattr(type(self), name, None), property):
            raise TypeError(
                f"replace cannot set {name}: {type(self).__name__}.{name} is read-only, and only "
                "the functions of its module change it."
            )
    return dataclasses.replace(self, **changes)


def _outermost(tree: PyTree, path: KeyPath) -> Iterator[tuple[KeyPath, State]]:
    for place, node in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        if is_state(node):
            yield (*path, *place), node


def _children(state: State) -> dict[str, PyTree]:
    """The fields that are not static."""
    fields = (f for f in dataclasses.fields(state) if f.metadata.get("pytree_node", True))
    return {f.name: getattr(state, f.name) for f in fields}


def _unmarked(state: State) -> dict[str, PyTree]:
    """The fields that declare no `env_axis`. Any states within them declare their own."""
    marked = {f.name for f in dataclasses.fields(state) if "env_axis" in f.metadata}
    children = _children(state) if state._batched else {}
    return {name: value for name, value in children.items() if name not in marked}


def _marked_axes(state: State) -> dict[str, PyTree]:
    """The fields that have an `env_axis`, with each leaf replaced by that axis in it."""

    def of_field(name: str, axis: int) -> PyTree:
        def of_leaf(path: KeyPath, x: Any) -> int:
            found = axis + (np.ndim(x) if axis < 0 else state._run_axes())
            if not 0 <= found < np.ndim(x):
                raise ValueError(
                    f"{type(state).__name__}.{name}{jax.tree_util.keystr(path)} has shape "
                    f"{np.shape(x)}, with no env_axis={axis}. A field that holds a state, or a "
                    "value for all environments, takes no env_axis."
                )
            return found

        return jax.tree.map_with_path(of_leaf, getattr(state, name))

    fields = dataclasses.fields(state) if state._batched else ()
    axes = {f.name: f.metadata.get("env_axis") for f in fields}
    return {name: of_field(name, axis) for name, axis in axes.items() if axis is not None}


def _to_json(value: Any) -> Any:
    """Returns `NotImplemented` for a value with no JSON form, such as a function."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        items = tuple(map(_to_json, value))
        return NotImplemented if NotImplemented in items else items
    return value if isinstance(value, int | float | str | None) else NotImplemented


def _as_arrays(state: State) -> State | None:
    """Makes arrays of Python numbers. Returns None for a tree of partition specs or vmap axes."""
    others = [x for x in jax.tree.leaves(state) if not hasattr(x, "dtype")]
    if not others:
        return state
    if len(others) == len(jax.tree.leaves(state)) or not all(map(np.isscalar, others)):
        return None
    return jax.tree.map(lambda x: x if hasattr(x, "dtype") else np.asarray(x), state)


def _shown(state: State, prefix: str = "") -> list[tuple[str, Any]]:
    """The arrays that a state and those within it display, by name."""
    shown = []
    for name, tree in state._contents().items():
        for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_state):
            full = prefix + name + jax.tree_util.keystr(path).replace("._", ".")
            shown += _shown(x, full + ".") if is_state(x) else [(full, x)]
    return shown
