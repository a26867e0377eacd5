"""Which logs a driver run writes for its monitors and seeds, wherever in the state they are."""

import resource

import chex
import jax
import jax.numpy as jnp
import pytest

import jaxroll
from jaxroll import Transition, driver, logs, monitor, plot, replay, sharding


def play(state, key):
    def add(mon):
        return monitor.add(mon, Transition(0.0, 0, 1.0, True, False, 0.0))

    return jax.tree.map(add, state, is_leaf=lambda x: isinstance(x, monitor.Monitor)), {}


def run(state, out, **options):
    return driver.run(play, state, jax.random.key(0), out=out, progress=False, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: {"a.b": m, "a": {"b": m}}, r"state\['a.b'\].*state\['a'\]\['b'\]"),
        (lambda m: {"a/b": m, "a_b": m}, r"state\['a_b'\].*state\['a/b'\]"),
        (lambda m: {"..": m, "a": m}, "no subfolder"),
        (lambda m: {"": m, "a": m}, "no subfolder"),
    ],
)
def test_monitors_that_would_share_a_folder_are_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        run(make(monitor.init(capacity=4)), tmp_path / "out", num_updates=1)
    assert not list(tmp_path.rglob("*monitor.csv"))


def test_the_plot_leaves_out_other_logs_in_the_folder(tmp_path, monkeypatch):
    curves, draw = [], plot.learning_curve
    monkeypatch.setattr(plot, "learning_curve", lambda *a, **k: curves.append(draw(*a, **k)))
    (tmp_path / "eval.monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n9,1,1\n9,1,2\n')
    run(monitor.init(capacity=4), tmp_path, num_updates=2)
    assert curves[0].lines[0].get_ydata().tolist() == [1, 1]


def test_a_failed_write_says_that_the_log_lacks_a_chunk(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(logs.MonitorWriter, "write", full)
    with pytest.raises(OSError, match="lacks this chunk's episodes"):
        run(monitor.init(capacity=4), tmp_path, num_updates=2)


def test_more_seeds_than_the_process_may_open_files(tmp_path, monkeypatch):
    def update(state, _):
        seed, mon = state
        return (seed, monitor.add(mon, Transition(0.0, 0, seed, True, False, 0.0))), {"x": seed}

    monkeypatch.setattr(plot, "learning_curve", lambda *_, **__: None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with (tmp_path / "probe").open("w") as probe:
        seeds = probe.fileno() + 64
    state = jax.vmap(lambda seed: (seed, monitor.init(capacity=4)))(jnp.arange(float(seeds)))
    keys = jax.random.split(jax.random.key(0), seeds)
    options = {"out": tmp_path, "outputs": ["csv", "tensorboard"], "progress": False}
    resource.setrlimit(resource.RLIMIT_NOFILE, (seeds, limits[1]))
    try:
        driver.run(jax.vmap(update), state, keys, num_updates=2, **options)
        with logs.MonitorWriter(tmp_path, num_runs=seeds, append=True) as writer:
            with pytest.raises(FileExistsError, match="another writer"):
                logs.MonitorWriter(tmp_path, num_runs=seeds, append=True)
            writer.rewind(dict.fromkeys(writer.position, 1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    runs = logs.load_runs(tmp_path, strict=True).values()
    assert [episodes["r"].tolist() for episodes in runs] == [[seed] for seed in range(seeds)]
    assert len(list(tmp_path.glob("run_*/*.tfevents.*"))) == seeds


class Learner(jaxroll.State):
    buf: replay.Replay
    mon: monitor.Monitor


class Agent(jaxroll.State):
    learner: Learner
    visits: jax.Array = jaxroll.field(env_axis=0)
    limit: int = jaxroll.field(static=True)

    def faults(self):
        return {"visits are past the limit": self.visits > self.limit}


def new_agent():
    buf = replay.init(0.0, capacity=64, num_envs=4, priority_exponent=1.0)
    return Agent(Learner(buf, monitor.init(num_envs=4, capacity=8)), jnp.zeros(4, "int32"), 6)


def act(agent, key):
    """Ends an episode in every environment. Its return is the number of earlier updates."""
    reward, done = agent.visits.astype("float32"), agent.visits >= 0
    mon = monitor.add(agent.learner.mon, Transition(None, None, reward, done, ~done, None))
    learner = Learner(replay.add(agent.learner.buf, reward), mon)
    return agent.replace(learner=learner, visits=agent.visits + 1), {}


@pytest.mark.parametrize("devices", [1, 2])
def test_states_within_a_users_state_are_logged_checked_and_resumed(tmp_path, devices):
    def train(out, num_updates):
        state, update = new_agent(), act
        if devices > 1:
            mesh = jax.make_mesh((devices,), ("env",))
            state = sharding.create(new_agent, mesh=mesh)
            update = sharding.data_parallel(act, state, mesh=mesh)
        options = {"num_updates": num_updates, "out": out, "resume": True, "progress": False}
        return driver.run(update, state, jax.random.key(0), **options).state

    train(tmp_path / "cut", 2)
    resumed = train(tmp_path / "cut", 6)
    chex.assert_trees_all_equal(resumed, train(tmp_path / "whole", 6))
    assert resumed.learner.buf.size == 24
    assert logs.load_results(tmp_path / "cut")["r"].tolist() == sorted([*range(6)] * 4)
    with pytest.raises(jaxroll.FaultError, match="Agent: 4 visits are past the limit"):
        train(tmp_path / "cut", 7)


def test_a_nested_monitor_is_named_by_its_place_and_reports_its_faults(tmp_path):
    def update(state, key):
        agent = state["agent"]
        for _ in range(3):  # 12 episodes, for a monitor that keeps 8
            agent, _ = act(agent, key)
        step = Transition(None, None, jnp.full(4, jnp.nan), *jnp.zeros((2, 4), bool), None)
        learner = agent.learner.replace(mon=monitor.add(agent.learner.mon, step))
        return {**state, "agent": agent.replace(learner=learner)}, {}

    state = {"agent": new_agent(), "eval": monitor.init()}
    with pytest.raises(jaxroll.FaultError, match=r"\['agent'\].learner.mon: 4 or more rewards"):
        driver.run(update, state, jax.random.key(0), num_updates=1, out=tmp_path, progress=False)
    assert len(logs.load_results(tmp_path / "agent.learner.mon")) == 12
