"""Gymnasium vector environments, ALE's and EnvPool, which run on the host."""

from collections.abc import Iterable
from typing import Any

from jaxroll._core import checks
from jaxroll.envs import _env
from jaxroll.envs._env import Env
from jaxroll.envs._host import _ale, _autoreset, _envpool, _envpool_limits, _vectors
from jaxroll.envs._suites import _adapter

# Vector wrappers whose running sums are right only with next-step autoreset and no partial reset.
_STATEFUL = {"RecordEpisodeStatistics", "NormalizeReward"}
_ASYNCHRONOUS = (
    "must have batch_size == num_envs: an asynchronous one returns whichever environments are "
    "ready, so a run cannot be repeated. To overlap stepping with the policy and the learner, give "
    "several synchronous ones to actors.Pool."
)


def from_gymnasium(
    vector_env: Any, *, info_keys: Iterable[str] = (), run_ahead: bool = False
) -> Env:
    """Adapts a Gymnasium vector environment, in any autoreset mode, ALE's own, or an EnvPool.

    It runs on the host, so call `collector` outside `jit`. The policy is still compiled, and the
    Transitions are those of any other environment, with no dummy reset steps.

    Args:
        vector_env: The environments. They stay yours to close.
        info_keys: The entries of `info` to keep in each Transition, with zeros at steps that lack
            them. To learn their types, the environments are reset now, and take random steps
            until each entry has come. A bare EnvPool is not touched.
        run_ahead: Accepts a next-step vector that cannot be reset in part, as behind the vector
            `NormalizeObservation`. Some of its environments get ahead of the others, and their
            extra steps open a later `collect`, so the steps are off-policy.

    Examples:
        >>> import gymnasium
        >>> from jaxroll import envs
        >>> envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", num_envs=4))
        Env(name=CartPole-v1, num_envs=4; obs: float32[4], action_space: Discrete(2),
            max_steps: 500)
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
    kind = _adapter_class(vector_env, vector)
    if kind.runs_ahead() and not run_ahead:
        raise ValueError(
            f"{type(vector_env).__name__} resets on the next step and cannot be reset in part, so "
            "some environments would run ahead, and a collect would return steps that earlier "
            "params chose. Wrap the single environments, or use jaxroll's monitor, normalizer and "
            "reward_scaler in place of vector wrappers. If off-policy steps are meant, pass "
            "run_ahead=True."
        )
    dynamics = kind(vector_env, checks.info_keys(info_keys))
    _check_single_wrappers(dynamics)
    return _env.new(dynamics)


def _adapter_class(env: Any, vector: Any) -> type[_vectors.Vector]:
    inner = env.unwrapped
    if _adapter.comes_from(inner, "supersuit"):
        raise TypeError(
            "SuperSuit's vectors follow Stable-Baselines3's protocol, not Gymnasium's: a row is "
            "an agent, and an episode's end is reported in another way. Make the PettingZoo "
            "environment one gymnasium.Env, with a Dict of the agents' observations and actions, "
            "and give those to gymnasium.vector.SyncVectorEnv. Or use envs.from_jaxmarl."
        )
    if hasattr(inner, "all_env_ids"):
        return _envpool_class(env)
    if type(env) is vector.SyncVectorEnv:
        return _autoreset.Sync
    mode = _autoreset_mode(env, vector)
    wrappers = _wrappers(env, vector)
    if mode != "NEXT_STEP":
        for wrapper in wrappers:
            _check_wrapper(wrapper, mode, vector)
    is_async = isinstance(inner, vector.AsyncVectorEnv)
    passes_masks = all(_is_stateless(wrapper, vector) for wrapper in wrappers)
    if "AtariVectorEnv" in _adapter.class_names(inner):
        if inner.batch_size != inner.num_envs:
            raise ValueError(f"ALE's vector environment {_ASYNCHRONOUS}")
        if mode == "SAME_STEP":
            return _ale.AleSameStep
        return _ale.AleMasked if passes_masks else _ale.Ale
    if mode == "SAME_STEP":
        return _autoreset.AsyncSameStep if is_async else _autoreset.SameStep
    if mode == "DISABLED":
        return _autoreset.Masked
    if is_async and not inner.shared_memory:
        raise ValueError(
            "With shared_memory=False and next-step autoreset, a worker whose episode ended resets "
            "again after a reset, and that dummy step cannot be recognised. Use shared_memory=True "
            "or another autoreset_mode."
        )
    if passes_masks and type(inner) in (vector.SyncVectorEnv, vector.AsyncVectorEnv):
        return _autoreset.Masked
    is_cartpole = type(env).__module__ == "gymnasium.envs.classic_control.cartpole"
    return _autoreset.CartPole if is_cartpole else _vectors.Vector


def _envpool_class(env: Any) -> type[_vectors.Vector]:
    pool = env.unwrapped
    if pool.config["max_num_players"] != 1:
        raise ValueError("An EnvPool must have one player.")
    if pool.config["batch_size"] not in (0, pool.config["num_envs"]):
        raise ValueError(f"An EnvPool {_ASYNCHRONOUS}")
    needs_reset = _envpool_limits.rule(pool).needs_reset
    if env is pool:
        return _envpool.ResetPool if needs_reset else _envpool.EnvPool
    if needs_reset:
        raise ValueError("This task must be reset at its time limit: take off the vector wrappers.")
    return _envpool.WrappedPool


def _autoreset_mode(env: Any, vector: Any) -> str:
    # Vectors of one environment class share their metadata, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{type(env.unwrapped).__name__} does not say when it resets, and a wrong guess would "
            "drop real steps. Set its attribute autoreset_mode to a gymnasium.vector.AutoresetMode."
        )
    return vector.AutoresetMode(mode).name


def _wrappers(env: Any, vector: Any) -> list[Any]:
    return [x for x in _adapter.layers(env, "env") if isinstance(x, vector.VectorWrapper)]


def _is_stateless(wrapper: Any, vector: Any) -> bool:
    """Whether a partial reset passes through. Others reject it, or take it for a whole one."""
    if not _adapter.comes_from(wrapper, "gymnasium"):
        return False
    module = type(wrapper).__module__.rpartition(".")[2]
    return module.startswith("vectorize_") or type(wrapper) is vector.VectorWrapper


def _check_wrapper(wrapper: Any, mode: str, vector: Any) -> None:
    """Refuses a vector wrapper that is wrong with same-step or disabled autoreset."""
    name = type(wrapper).__name__
    if _adapter.class_names(wrapper) & _STATEFUL:
        raise ValueError(
            f"The running sums of the vector wrapper {name} are wrong with AutoresetMode.{mode}. "
            "Wrap the single environments, or use jaxroll's monitor and reward_scaler."
        )
    if mode != "SAME_STEP" or getattr(wrapper, "handles_final_obs", False):
        return
    has_own_step = not type(wrapper).step.__module__.startswith("gymnasium.")
    if has_own_step or isinstance(wrapper, vector.VectorObservationWrapper):
        raise ValueError(
            f"With same-step autoreset an episode's last next_obs is info['final_obs'], and {name} "
            "may change observations and not that entry. Wrap the single environments. If it "
            "changes both or neither, give it the attribute handles_final_obs = True."
        )


def _check_single_wrappers(dynamics: _vectors.Vector) -> None:
    for spec in dynamics.specs:
        for wrapper in getattr(spec, "additional_wrappers", ()):
            options = wrapper.kwargs or {}
            if wrapper.name == "AtariPreprocessing" and options.get("terminal_on_life_loss"):
                raise ValueError(f"AtariPreprocessing(terminal_on_life_loss=True) {_ale.ONE_LIFE}")
