"""What the examples share: their flags, and running an agent over seeds or devices."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import collector, driver, envs, monitor, sharding

EVAL_EPISODES = 128
# The flags in which a resumed run may differ from the one that it continues.
MAY_CHANGE = {"total_steps", "out", "resume", "checkpoint_seconds"}
MAY_CHANGE |= {"coordinator_address", "num_processes", "process_id"}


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
    out: str = flag("", "a folder for logs, checkpoints and a learning curve")
    resume: bool = flag(False, "continue from the checkpoint in --out, if there is one")
    checkpoint_seconds: float = flag(60.0, "time between checkpoints, with --out")
    devices: int = flag(1, "split the environments over this many devices, in all processes")
    coordinator_address: str = flag("", "HOST:PORT of process 0, or 'auto' on a TPU pod or Slurm")
    num_processes: int = flag(1, "how many processes take part")
    process_id: int = flag(0, "which of them this is")

    @property
    def num_updates(self) -> int:
        """How many updates make `total_steps`."""
        return -(-self.total_steps // (self.num_envs * self.num_steps))

    @property
    def axis_name(self) -> str | None:
        """The mesh axis that `update` runs under, if any."""
        return "env" if self.devices > 1 else None

    def make_monitor(self) -> monitor.Monitor:
        """Returns a monitor with room for two updates' episodes, however short they are."""
        capacity = max(4096, 2 * self.num_envs * self.num_steps // self.devices)
        return monitor.init(num_envs=self.num_envs, capacity=capacity, shards=self.devices)

    def mean_over_devices(self, x: Any) -> Any:
        """Averages over the mesh axis. Applied to a loss, it averages the gradients too."""
        return jax.lax.pmean(x, self.axis_name) if self.axis_name else x


class Agent(NamedTuple):
    """An algorithm, ready to run."""

    init: Callable[[jax.Array], Any]  # key -> state
    update: Callable[[Any, jax.Array], tuple[Any, Any]]  # state, key -> state, metrics
    greedy: Callable[..., Any]  # the policy to evaluate; its params are `state.learner`
    carry: Any = None  # the policy's initial carry, if it is recurrent


C = TypeVar("C", bound=Config)


def main(config_type: type[C], build: Callable[[C, envs.Env], Agent], doc: str | None) -> None:
    """Reads the flags, trains, and prints the evaluation."""
    parser = _parser(config_type, doc)
    config = config_type(**vars(parser.parse_args()))
    try:
        _check(config)
        mesh = _connect(config)
        env = envs.make(config.env)
        agent = build(config, env)
        if config.out:
            _keep_flags(config)
        init_key, train_key, eval_key = jax.random.split(jax.random.key(config.seed), 3)
        if mesh is not None:
            state = sharding.create(agent.init, init_key, mesh=mesh)
            update = sharding.data_parallel(agent.update, state, mesh=mesh)
        elif config.num_seeds > 1:
            state = jax.jit(jax.vmap(agent.init))(jax.random.split(init_key, config.num_seeds))
            update = jax.vmap(agent.update)
            train_key = jax.random.split(train_key, config.num_seeds)
        else:
            state, update = jax.jit(agent.init)(init_key), agent.update
        result = driver.run(
            update,
            state,
            train_key,
            num_updates=config.num_updates,
            out=config.out or None,
            env_id=config.env,
            checkpoint_every=timedelta(seconds=config.checkpoint_seconds) if config.out else None,
            resume=config.resume,
            donate=True,
        )
    except (ValueError, FileExistsError) as error:
        parser.exit(2, f"error: {error}\n")
    if result.interrupted:
        parser.exit(130)
    _evaluate(config, env, agent, result.state.learner, eval_key)


def flatten(obs: Any) -> jax.Array:
    """Turns a batch of observations of any structure into `[B, features]` floats."""
    parts = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(obs)]
    return jnp.concatenate(parts, axis=1)


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """Returns each action's entry on the last axis."""
    rows = jnp.indices(action.shape, action.dtype, sparse=True)
    # Without the promise, a GPU in deterministic mode sorts or loops to compute the gradient.
    return values.at[(*rows, action)].get(unique_indices=True)


def num_actions(env: envs.Env) -> int:
    """Returns the size of a discrete action space, and refuses any other."""
    if not isinstance(env.action_space, envs.Discrete):
        raise ValueError(f"This example needs discrete actions, and {env.name} has none.")
    return int(env.action_space.n)


def _parser(config_type: type[Config], doc: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    shared = {field.name: field.metadata for field in dataclasses.fields(Config)}
    for field in dataclasses.fields(config_type):
        name, text = "--" + field.name.replace("_", "-"), (field.metadata or shared[field.name])
        if field.type is bool:
            parser.add_argument(name, action="store_true", help=text["help"])
        else:
            default = f" (default: {field.default})" if field.default != "" else ""
            kind = type(field.default)
            parser.add_argument(name, type=kind, default=field.default, help=text["help"] + default)
    return parser


def _check(config: Config) -> None:
    for name, value in vars(config).items():
        least = 1 if type(value) is int and name not in ("seed", "process_id") else 0
        if isinstance(value, int | float) and not value >= least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, got {value}.")
    if config.devices > 1 and config.num_seeds > 1:
        raise ValueError("Choose one of --devices and --num-seeds.")
    if config.resume and not config.out:
        raise ValueError("--resume needs the --out folder of the run.")
    if config.num_processes > 1 and not config.coordinator_address:
        raise ValueError("--num-processes needs --coordinator-address.")
    if config.coordinator_address and config.devices < max(2, config.num_processes):
        raise ValueError("With several processes, --devices counts the devices of them all.")


def _keep_flags(config: Config) -> None:
    """Records a new run's flags, and holds a resumed one to them."""
    out = Path(config.out).expanduser()
    file = out / "flags.json"
    flags = {name: value for name, value in vars(config).items() if name not in MAY_CHANGE}
    if not (file.exists() and (out / "checkpoint").exists()):
        if jax.process_index() == 0 and ":/" not in config.out:  # the driver refuses a URL
            out.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(flags, indent=2) + "\n")
    elif not config.resume:
        raise ValueError(f"{out} holds an earlier run. Pass --resume, or choose another --out.")
    else:
        for name, value in json.loads(file.read_text()).items():
            if flags.get(name, value) != value:
                option = "--" + name.replace("_", "-")
                raise ValueError(f"The run in {out} has {option} {value}, not {flags[name]}.")


def _connect(config: Config) -> jax.sharding.Mesh | None:
    """Joins the other processes, if any, and returns the mesh, if there is to be one."""
    if config.devices == 1:
        return None
    if jax.config.values["jax_num_cpu_devices"] < 0:  # lets a CPU stand in for accelerators
        jax.config.update("jax_num_cpu_devices", config.devices // config.num_processes)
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
    return jax.make_mesh((config.devices,), ("env",), (jax.sharding.AxisType.Auto,))


def _evaluate(config: Config, env: envs.Env, agent: Agent, learner: Any, key: jax.Array) -> None:
    def returns(learner: Any) -> jax.Array:
        return collector.evaluate(
            env, agent.greedy, learner, key, num_episodes=EVAL_EPISODES, carry=agent.carry
        ).episode_return

    learner = jax.device_get(learner)
    scores = np.asarray(jax.vmap(returns)(learner) if config.num_seeds > 1 else returns(learner))
    if config.num_seeds > 1:
        print("by seed:", " ".join(f"{score:.2f}" for score in scores.mean(1)))
    print(f"eval return: {scores.mean():.2f} (std {scores.std():.2f}, {scores.size} episodes)")
