"""Gymnasium vector environments, ALE's and EnvPool, which run on the host."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from jaxroll._core import checks
from jaxroll.envs import _env
from jaxroll.envs._env import Env
from jaxroll.envs._host import _envpool, _vectors
from jaxroll.envs._suites import _adapter

# Vector wrappers that clear their state for all environments when only some are reset.
_STATEFUL = {"RecordEpisodeStatistics", "NormalizeReward"}
_ASYNCHRONOUS = (
    "must have batch_size == num_envs: an asynchronous one returns whichever environments are "
    "ready, so a run cannot be repeated. To overlap stepping with the policy and the learner, give "
    "several synchronous ones to actors.Pool."
)


def from_gymnasium(vector_env: Any, *, info_keys: Iterable[str] = ()) -> Env:
    """Adapts a Gymnasium vector environment, in any autoreset mode, ALE's own, or an EnvPool.

    It runs on the host, so call `collector` outside `jit`. The policy is still compiled, and the
    Transitions are those of any other environment, with no dummy reset steps.

    Args:
        vector_env: The environments. They stay yours to close.
        info_keys: The entries of `info` to keep in each Transition, with zeros at steps that lack
            them. To learn their types, the environments are reset now, and take random steps
            until each entry has come. An EnvPool is not touched.

    Examples:
        >>> import gymnasium
        >>> from jaxroll import envs
        >>> envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", num_envs=4))
        Env(name=CartPole-v1, num_envs=4)
    """
    vector = _adapter.load("gymnasium.vector", "gymnasium")
    if not isinstance(vector_env, vector.VectorEnv):
        raise TypeError(
            f"vector_env must be a vector environment, got {type(vector_env).__name__}. Make one "
            "with gymnasium.make_vec(id, num_envs), or with envpool.make_gymnasium(id, num_envs=) "
            "from the envpool extra."
        )
    if type(vector_env).__name__ == "DictInfoToList":  # which changes nothing but the form of info
        vector_env = vector_env.env
    dynamics = _adapter_class(vector_env, vector)(vector_env, checks.info_keys(info_keys))
    for message in _caveats(dynamics, vector):
        warnings.warn(message, stacklevel=2)
    return _env.new(dynamics)


def _adapter_class(env: Any, vector: Any) -> type[_vectors.Vector]:
    inner = env.unwrapped
    if hasattr(inner, "all_env_ids"):
        config = inner.config
        if config["max_num_players"] != 1:
            raise ValueError("An EnvPool must have one player.")
        if config["batch_size"] not in (0, config["num_envs"]):
            raise ValueError(f"An EnvPool {_ASYNCHRONOUS}")
        return _envpool.EnvPool if env is inner else _vectors.Vector
    if type(env) is vector.SyncVectorEnv:
        return _vectors.Sync
    # Vectors of one environment class share their metadata, so the attribute comes first.
    modes = vector.AutoresetMode
    mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    mode = modes(mode or modes.NEXT_STEP)
    if "AtariVectorEnv" in _adapter.class_names(inner):
        if inner.batch_size != inner.num_envs:
            raise ValueError(f"ALE's vector environment {_ASYNCHRONOUS}")
        return _envpool.AleSameStep if mode == modes.SAME_STEP else _envpool.Ale
    if mode != modes.NEXT_STEP:
        return _vectors.SameStep if mode == modes.SAME_STEP else _vectors.Masked
    if isinstance(inner, vector.AsyncVectorEnv) and not inner.shared_memory:
        raise ValueError(
            "With shared_memory=False and next-step autoreset, a worker whose episode ended resets "
            "again after a reset, and that dummy step cannot be recognised. Use shared_memory=True "
            "or another autoreset_mode."
        )
    # Vector wrappers reject a partial reset, or take it for a whole one.
    if type(env) is vector.AsyncVectorEnv:
        return _vectors.Masked
    is_cartpole = type(env).__module__ == "gymnasium.envs.classic_control.cartpole"
    return _vectors.CartPole if is_cartpole else _vectors.Vector


def _caveats(dynamics: _vectors.Vector, vector: Any) -> Iterator[str]:
    layer = dynamics.env
    if dynamics.runs_ahead:
        yield (
            f"{type(layer).__name__} resets on the next step and cannot safely be reset in "
            "part. Its dummy steps are dropped, so some environments run ahead, and their extra "
            "steps open the next collect although the earlier params chose them. To stay on "
            "policy, wrap the single environments, or use another autoreset_mode."
        )
    while isinstance(layer, vector.VectorWrapper):
        name = type(layer).__name__
        if isinstance(dynamics, _vectors.SameStep) and not _adapter.comes_from(layer, "gymnasium"):
            yield (
                f"With same-step autoreset, an episode's last next_obs is info['final_obs']. If "
                f"{name} changes observations, it must change that entry too."
            )
        if isinstance(dynamics, _vectors.SameStep) and name == "RecordEpisodeStatistics":
            yield (
                f"With same-step autoreset, the vector wrapper {name} misses the first step of "
                "each later episode. Wrap the single environments instead."
            )
        if isinstance(dynamics, _vectors.Masked) and _adapter.class_names(layer) & _STATEFUL:
            yield (
                f"With autoreset disabled, the vector wrapper {name} clears its running sums for "
                "all environments whenever one is reset, so they are wrong. Wrap the single "
                "environments instead."
            )
        layer = layer.env
