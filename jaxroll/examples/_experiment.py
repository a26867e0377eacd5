"""The command line around an agent: its flags, its `--out` folder, and its seeds or devices.

Copy this file along with an example. Like the examples, it uses only jaxroll's public API.
"""

import argparse
import atexit
import contextlib
import dataclasses
import gc
import json
import os
import re
from collections.abc import Callable
from datetime import timedelta
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import AxisType, Mesh

from jaxroll import FaultError, collector, driver, envs, logs, sharding

# The flags with a limit of their own. Any other must fit in an int32 or a float32.
LARGEST = {"seed": 2**63 - 1, "total_steps": inf, "checkpoint_seconds": inf, "clip": inf}
MAY_BE_ZERO = {"seed", "process_id", "eval_every"}
# The flags that say where and how a run goes on, and so are not part of its config.
MAY_CHANGE = {"out", "resume", "checkpoint_seconds", "eval_every"}
MAY_CHANGE |= {"devices", "coordinator_address", "num_processes", "process_id"}
CACHE = {"jax_persistent_cache_min_compile_time_secs": 0, "jax_compilation_cache_max_size": 2**27}


def flag(default: Any, help: str) -> Any:
    """Declares a setting that is also a command-line flag."""
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass(frozen=True)
class Config:
    """The flags of every example."""

    env: str = flag("CartPole-v1", "a gymnax id")
    seed: int = flag(0, "seeds the whole run")
    num_seeds: int = flag(1, "independent runs, vmapped")
    total_steps: int = flag(100_000, "environment steps of each run, rounded up to whole updates")
    num_envs: int = flag(16, "environments stepped together, over all devices")
    num_steps: int = flag(128, "steps of each environment in one update")
    out: str = flag("", "a folder or gs:// path for logs, checkpoints and a learning curve")
    resume: bool = flag(False, "continue from the checkpoint in --out, if there is one")
    checkpoint_seconds: float = flag(60.0, "time between checkpoints, with --out")
    devices: int = flag(1, "split the environments over this many devices, in all processes")
    coordinator_address: str = flag("", "HOST:PORT of process 0, or 'auto' on a TPU pod or Slurm")
    num_processes: int = flag(1, "how many processes take part")
    process_id: int = flag(0, "which of them this is")
    eval_every: int = flag(0, "updates between evaluations, which are logged")

    @property
    def num_updates(self) -> int:
        """How many updates make `total_steps`, rounded up."""
        return -(-self.total_steps // (self.num_envs * self.num_steps))

    @property
    def num_gradient_steps(self) -> int:
        """How many steps the optimizer takes in the whole run."""
        return self.num_updates

    def make_env(self) -> envs.Env:
        """Returns the environment that `env` names."""
        return envs.make(self.env)

    def mean_over_devices(self, x: Any) -> Any:
        """Averages over the mesh axis. Applied to a loss, it averages the gradients too."""
        return jax.lax.pmean(x, "env") if self.devices > 1 else x


class Agent(NamedTuple):
    """An algorithm, ready to run."""

    init: Callable[[jax.Array], Any]  # key -> state
    update: Callable[..., tuple[Any, Any]]  # state, key -> state, metrics
    greedy: Callable[..., Any]  # the policy to evaluate; its params are `state.learner`
    carry: Any = None  # the policy's initial carry, if it is recurrent
    compare_with_random: bool = False  # whether to print the score of random play too
    eval_episodes: int = 128
    # For environments on the host: `with actors(update, state, key) as update` starts them, and
    # gives `update` their steps as a third argument.
    actors: Callable[..., Any] | None = None


C = TypeVar("C", bound=Config)


def main(config_type: type[C], build: Callable[[C, envs.Env], Agent], doc: str | None) -> None:
    """Reads the flags, trains, and prints the evaluation."""
    # Python would spend a second searching JAX's many objects for garbage, half of it at exit.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
    parser = _parser(config_type, doc)
    try:
        config = config_type(**vars(parser.parse_args()))
        _check_flags(config)
        _use_cache(config)
        mesh = _connect(config)
        env = config.make_env()
        agent = build(config, env)
        settings, resume = _settings(config)
        with jax.enable_x64("seed_bits" not in settings or jax.enable_x64.value):  # keeps 64 bits
            key = jax.random.key(config.seed)
        init_key, train_key, eval_key = jax.random.split(key, 3)
        options = {"config": settings, "resume": resume}
        result = _train(config, env, agent, mesh, init_key, train_key, options)
    except (argparse.ArgumentError, ValueError, OverflowError, OSError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    except (FaultError, jax.errors.JaxRuntimeError) as error:  # such as NaN, or no memory left
        parser.exit(1, f"error: {error}\n")
    if result.interrupted:
        parser.exit(130)
    _print_scores(config, env, agent, result, eval_key)


def flatten(obs: Any) -> jax.Array:
    """Turns a batch of observations of any structure into `[B, features]` floats."""
    parts = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(obs)]
    return jnp.concatenate(parts, axis=1)


def at_action(values: jax.Array, action: jax.Array) -> jax.Array:
    """Returns each action's entry on the last axis."""
    rows = jnp.indices(action.shape, action.dtype, sparse=True)
    # Without `unique_indices`, a GPU in deterministic mode sorts or loops for the gradient.
    return values.at[(*rows, action)].get(unique_indices=True)


def num_actions(env: envs.Env) -> int:
    """Returns the size of a discrete action space, and refuses any other."""
    if not isinstance(env.action_space, envs.Discrete):
        raise ValueError(f"This example needs discrete actions, and {env.name} has none.")
    return int(env.action_space.n)


def _parser(config_type: type[Config], doc: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        exit_on_error=False,
    )
    # A subclass that only changes a flag's default keeps the help of its base.
    fields = [field for base in config_type.__mro__[1:-1] for field in dataclasses.fields(base)]
    inherited = {field.name: field.metadata for field in fields if field.metadata}
    for field in dataclasses.fields(config_type):
        name = "--" + field.name.replace("_", "-")
        text = (field.metadata or inherited[field.name])["help"]
        if field.type is bool:
            parser.add_argument(name, action="store_true", help=text)
        else:
            if field.default != "":
                text += f" (default: {field.default})"
            parser.add_argument(name, type=type(field.default), default=field.default, help=text)
    return parser


def _check_flags(config: Config) -> None:
    for name, value in vars(config).items():
        if type(value) in (int, float):
            least = 1 if type(value) is int and name not in MAY_BE_ZERO else 0
            most = LARGEST.get(name, 2**31 - 1 if type(value) is int else 1e38)
            if not least <= value <= most:
                bound = f"at most {most}" if value > most else f"at least {least}"
                raise ValueError(f"--{name.replace('_', '-')} must be {bound}, got {value}.")
    if config.num_gradient_steps >= 2**31:
        raise ValueError("--total-steps is too large: it takes 2**31 gradient steps or more.")
    if config.num_envs * config.num_steps // config.devices >= 2**30:
        raise ValueError("--num-envs times --num-steps must be below 2**30 on each device.")
    if config.num_envs % config.devices:
        raise ValueError(f"--devices {config.devices} must divide --num-envs {config.num_envs}.")
    longest = timedelta.max.days * 86_400
    if config.out and config.checkpoint_seconds > longest:
        raise ValueError(f"--checkpoint-seconds must be at most {longest}.")
    if config.devices > 1 and config.num_seeds > 1:
        raise ValueError("Choose one of --devices and --num-seeds.")
    if config.resume and not config.out:
        raise ValueError("--resume needs the --out folder of the run.")
    if config.eval_every and not config.out:
        raise ValueError("--eval-every needs an --out folder for its results.")
    if config.num_processes > 1 and not config.coordinator_address:
        raise ValueError("--num-processes needs --coordinator-address.")
    if config.coordinator_address and config.devices < max(2, config.num_processes):
        raise ValueError("With several processes, --devices counts the devices of them all.")
    if config.coordinator_address not in ("", "auto"):
        address = re.fullmatch(r".+:([0-9]{1,5})", config.coordinator_address)
        if not (address and 0 < int(address[1]) < 2**16):
            raise ValueError("--coordinator-address must be HOST:PORT or 'auto'.")
        if config.process_id >= config.num_processes:
            raise ValueError("--process-id must be less than --num-processes.")


def _use_cache(config: Config) -> None:
    """Keeps compiled programs for later runs, unless JAX's cache has a folder or is off."""
    now = jax.config.values
    if now["jax_compilation_cache_dir"] is not None or not now["jax_enable_compilation_cache"]:
        return
    if config.coordinator_address:  # GPUs tune together, and may wait for one that read a cache.
        return
    with contextlib.suppress(OSError, RuntimeError):  # no home, or none that can be written
        folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxroll").resolve()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()  # Whoever can write here can run code in this process.
        if status.st_mode & 0o077 or status.st_uid != os.getuid() or not os.access(folder, os.W_OK):
            return
        for entry in folder.glob("*-cache"):  # JAX writes an entry's time last: a kill leaves none.
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        for name, value in (CACHE | {"jax_compilation_cache_dir": str(folder)}).items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def _connect(config: Config) -> Mesh | None:
    """Joins the other processes, if any, and returns the mesh, if there is to be one."""
    if config.devices == 1:
        return None
    if jax.config.values["jax_num_cpu_devices"] < 0:  # lets a CPU stand in for accelerators
        jax.config.update("jax_num_cpu_devices", config.devices // config.num_processes)
    if config.coordinator_address:  # The service would swallow a SIGTERM outside driver.run.
        jax.config.update("jax_enable_preemption_service", False)
    if config.coordinator_address == "auto":
        jax.distributed.initialize()
    elif config.coordinator_address:
        jax.distributed.initialize(
            config.coordinator_address,
            config.num_processes,
            config.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=config.coordinator_address,
        )
    available = jax.device_count()
    if config.devices > available or (jax.process_count() > 1 and config.devices != available):
        raise ValueError(f"--devices is {config.devices}, but JAX has {available}.")
    # Not jax.make_mesh, which refuses several GPU nodes or TPU slices.
    return Mesh(jax.devices()[: config.devices], ("env",), (AxisType.Auto,))


def _settings(config: Config) -> tuple[dict[str, Any], bool | str]:
    """Returns the driver's `config` and `resume`, after comparing the flags with the folder's."""
    settings = {name: value for name, value in vars(config).items() if name not in MAY_CHANGE}
    if not config.out:
        return settings, False
    saved = logs.load_config(config.out)  # It also raises a clear error for a path that is no use.
    out = epath.Path(config.out).expanduser()
    if not (out / "checkpoint").exists():
        return settings, config.resume
    if not config.resume:
        raise ValueError(f"{out} holds an earlier run. Pass --resume, or choose another --out.")
    if saved is None and (out / "flags.json").exists():
        # An earlier release's record. If that names no number, the run used 32 bits of its seed.
        saved = {"seed_bits": 32} | json.loads((out / "flags.json").read_text())
    saved = saved or {}
    for name, value in settings.items():
        if name != "total_steps" and saved.get(name, value) not in (value, str(value)):
            option = "--" + name.replace("_", "-")
            raise ValueError(f"The run in {out} has {option} {saved[name]}, not {value}.")
    if saved.get("seed_bits") == 32:
        settings["seed_bits"] = 32
    # Another length changes the schedules in the update, which the driver would refuse.
    return settings, saved.get("total_steps") == config.total_steps or "changed"


def _train(
    config: Config,
    env: envs.Env,
    agent: Agent,
    mesh: Mesh | None,
    init_key: jax.Array,
    train_key: jax.Array,
    options: dict[str, Any],
) -> driver.Result:
    def evaluate(state: Any, key: jax.Array) -> dict[str, jax.Array]:
        # Each process evaluates its own host environments, so it needs local parameters.
        learner = state.learner if agent.actors is None else jax.device_get(state.learner)
        return {"return": _returns(env, agent, agent.greedy, learner, key).mean()}

    if mesh is not None:
        state = sharding.create(agent.init, init_key, mesh=mesh)
        update = sharding.data_parallel(agent.update, state, mesh=mesh)
    elif config.num_seeds > 1:
        state = jax.jit(jax.vmap(agent.init))(jax.random.split(init_key, config.num_seeds))
        update = jax.vmap(agent.update)
        evaluate = jax.vmap(evaluate)
        train_key = jax.random.split(train_key, config.num_seeds)
    else:
        state = jax.jit(agent.init)(init_key)
        update = agent.update
    with contextlib.ExitStack() as stack:
        if agent.actors is not None:
            actor_key = jax.random.fold_in(train_key, 2**31)  # a key that no update gets
            update = stack.enter_context(agent.actors(jax.jit(update), state, actor_key))
        return driver.run(
            update,
            state,
            train_key,
            num_updates=config.num_updates,
            out=config.out or None,
            env_id=config.env,
            checkpoint_every=timedelta(seconds=config.checkpoint_seconds) if config.out else None,
            donate=True,
            compile=agent.actors is None,
            evaluate=evaluate if config.eval_every else None,
            evaluate_every=config.eval_every or None,
            **options,
        )


def _returns(env: envs.Env, agent: Agent, policy: Any, params: Any, key: jax.Array) -> jax.Array:
    """Returns the score of each of the evaluation's episodes."""
    count = agent.eval_episodes
    records = collector.evaluate(env, policy, params, key, num_episodes=count, carry=agent.carry)
    return records.episode_return.reshape(count, -1).mean(1)  # over the agents


def _print_scores(
    config: Config, env: envs.Env, agent: Agent, result: driver.Result, key: jax.Array
) -> None:
    def policy(params: tuple[Any, bool], obs: Any, *rest: Any) -> tuple[Any, ...]:
        learner, at_random = params
        action, *others = agent.greedy(learner, obs, *rest)
        if agent.compare_with_random:  # One policy for both scores compiles only once.
            action = jnp.where(at_random, collector.random_policy(env)(None, obs, *rest)[0], action)
        return action, *others

    def scores(at_random: bool) -> np.ndarray:
        def returns(learner: Any) -> jax.Array:
            return _returns(env, agent, policy, (learner, np.bool_(at_random)), key)

        return np.asarray((jax.vmap(returns) if config.num_seeds > 1 else returns)(learner))

    learner = jax.device_get(result.state.learner)
    if agent.compare_with_random:
        print(f"random play: {scores(at_random=True).mean():.2f}")
    greedy = scores(at_random=False)
    if config.num_seeds > 1:
        pairs = zip(greedy.mean(1), result.diverged, strict=True)
        print("by seed:", *("diverged" if is_lost else f"{x:.2f}" for x, is_lost in pairs))
        greedy = greedy[~result.diverged]
    print(f"eval return: {greedy.mean():.2f} (std {greedy.std():.2f}, {greedy.size} episodes)")
