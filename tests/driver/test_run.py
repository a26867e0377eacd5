import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import FaultError, Transition, driver, logs, monitor, rollout

NUM_ENVS = 3


def run(update, state, key=None, **options):
    key = jax.random.key(0) if key is None else key
    return driver.run(update, state, key, **{"progress": False, **options})


def walk(x, key):
    x = 0.9 * x + jax.random.normal(key, dtype="float32")
    return x, {"x": x}


def draw(key):
    reward, end = jax.random.uniform(key, (2, NUM_ENVS), "float32")
    return reward, end < 0.4


def play(state, key):
    reward, done = draw(key)
    step = Transition(reward, reward, reward, done, jnp.zeros_like(done), reward)
    mon = monitor.add(state["monitor"], step)
    return {"monitor": mon}, {"reward": reward[0], "episodes": monitor.summary(mon)["episodes"]}


def new_game(_=None, capacity=8):
    return {"monitor": monitor.init(num_envs=NUM_ENVS, capacity=capacity)}


def returns_by_hand(key, num_updates):
    totals, finished = np.zeros(NUM_ENVS, np.float32), []
    for i in range(num_updates):
        reward, done = map(np.asarray, draw(jax.random.fold_in(key, i)))
        totals += reward
        finished += totals[done].tolist()
        totals[done] = 0
    return finished


def test_result_and_log_depend_on_neither_chunks_nor_restarts(tmp_path, both_sides):
    x, xs = jnp.float32(0), []
    for i in range(600):
        x, _ = jax.jit(walk)(x, jax.random.fold_in(jax.random.key(0), i))
        xs.append(float(x))
    options = {"num_updates": 600, "log_every": 7}
    results = [
        run(walk, jnp.float32(0), out=tmp_path / str(size), chunk_size=size, **options)
        for size in (None, 5, 600)
    ]
    half = run(walk, jnp.float32(0), out=tmp_path / "split", num_updates=301, log_every=7)
    results.append(run(walk, half.state, out=tmp_path / "split", start=301, **options))
    assert len({(float(r.state), float(r.metrics["x"]), r.num_updates) for r in results}) == 1
    assert len({path.read_text() for path in tmp_path.glob("*/progress.csv")}) == 1
    frame = logs.load_progress(tmp_path / "5")
    assert frame["step"].tolist() == [*range(7, 600, 7), 600]
    np.testing.assert_allclose(frame["x"], np.array(xs)[frame["step"] - 1], atol=1e-5)


def test_metrics_of_one_type_are_kept_apart(both_sides):
    def update(n, key):
        x = n.astype("float32")
        return n + 1, {
            "a": x,
            "b": n,
            "c": {"d": jnp.stack([x, -x]), "e": x / 2},
            "f": n > 1,
            "g": 7,
        }

    metrics = jax.tree.map(
        np.ndarray.tolist, jax.tree.map(np.asarray, run(update, 0, num_updates=4).metrics)
    )
    assert metrics == {"a": 3, "b": 3, "c": {"d": [3, -3], "e": 1.5}, "f": True, "g": 7}


def test_one_compilation_despite_weak_types_and_a_remainder(caplog):
    def update(state, key):
        count, total, _ = state
        return (count + 1, total + jnp.float32(0.5), jnp.float32(1)), {}

    ends = []
    with jax.log_compiles():
        result = run(
            update,
            (0, 0.0, jnp.asarray(0.0)),
            num_updates=10,
            chunk_size=4,
            callback=lambda result: ends.append(result.num_updates),
        )
    assert ends == [4, 8, 10]
    assert [float(x) for x in result.state] == [10, 5, 1]
    assert caplog.text.count("Compiling jit(chunk)") == 1


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_donation_with_one_buffer_twice(donate, make_key, both_sides):
    def update(state, key):
        online, target, host, kept = state
        return (online + 1, target + 2, host + 3, kept), None

    params, key, host = jnp.zeros(4), make_key(0), np.zeros(64, np.float32)
    result = run(update, (params, params, host, key), key, num_updates=5, donate=donate)
    assert [float(x[0]) for x in result.state[:3]] == [5, 10, 15]
    assert params.is_deleted() == donate
    assert not key.is_deleted()
    assert not host.any()


def test_every_episode_is_logged_once_through_a_small_monitor(tmp_path, capsys):
    result = run(play, new_game(), num_updates=60, out=tmp_path, chunk_size=60, progress=True)
    expected = returns_by_hand(jax.random.key(0), 60)
    assert len(expected) == int(result.metrics["episodes"]) > 8
    np.testing.assert_allclose(logs.load_results(tmp_path, strict=True)["r"], expected, rtol=1e-6)
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    bar = capsys.readouterr().err
    assert all(part in bar for part in ("60/60", "steps/s", "return"))
    with pytest.raises(FileExistsError, match="earlier run"):
        run(play, new_game(), num_updates=60, out=tmp_path)


def test_seeds_are_logged_apart(tmp_path):
    keys = jax.random.split(jax.random.key(1), 2)
    run(jax.vmap(play), jax.vmap(new_game)(keys), keys, num_updates=20, out=tmp_path)
    progress = logs.load_progress(tmp_path)
    for seed, key in enumerate(keys):
        expected = returns_by_hand(key, 20)
        episodes = logs.load_results(tmp_path / f"{seed}.monitor.csv")
        np.testing.assert_allclose(episodes["r"], expected, rtol=1e-6)
        assert progress[progress["run"] == seed]["episodes"].iloc[-1] == len(expected)


def test_faults_stop_the_run():
    step = Transition(0.0, 0, 1.0, False, False, 0.0)
    buf = rollout.init(step, num_steps=3)
    with pytest.raises(FaultError, match="after 4 updates") as caught:
        run(lambda b, _: (rollout.add(b, step), None), buf, num_updates=9, chunk_size=2)
    assert caught.value.result.state.size == 3


@pytest.mark.parametrize("culprit", ["outputs", "callback"])
def test_an_error_between_chunks_carries_the_state(culprit):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == 2:
            raise OSError("No space left on device")

    options = {"outputs": [fail]} if culprit == "outputs" else {"callback": fail}
    with pytest.raises(OSError, match="state after 6 updates") as caught:
        run(walk, jnp.float32(0), num_updates=9, chunk_size=3, log_every=3, **options)
    kept = caught.value.result
    assert kept.metrics["x"] == kept.state
    rest = run(walk, kept.state, start=kept.num_updates, num_updates=9)
    assert rest.state == run(walk, jnp.float32(0), num_updates=9).state


@pytest.mark.parametrize(
    ("update", "options", "error", "message"),
    [
        (lambda s, _: s, {}, TypeError, "pair"),
        (lambda s, _: ({}, {}), {}, TypeError, "structure"),
        (lambda s, _: ({"w": s["w"][:1]}, {}), {}, TypeError, r"state\['w'\]"),
        (lambda s, _: ({"w": s["w"].astype(int)}, {}), {}, TypeError, r"state\['w'\]"),
        (lambda s, _: (s, 1.0), {}, TypeError, "dict"),
        (lambda s, _: (s, {}), {"num_updates": 1e3}, TypeError, "num_updates"),
        (lambda s, _: (s, {}), {"chunk_size": 0}, ValueError, "chunk_size"),
    ],
)
def test_bad_input(update, options, error, message):
    with pytest.raises(error, match=message):
        run(update, {"w": jnp.zeros(2)}, **{"num_updates": 3, **options})


SHARDED = """
import jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_log_compiles", True)
from jaxroll import driver
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), jax.P("x"))
    state = jax.device_put(jnp.ones(4), sharding), jnp.zeros(())
    update = lambda s, key: ((s[0] + 1, s[1] + s[0].sum()), {"total": s[1], "each": s[0]})
    x, total = driver.run(update, state, jax.random.key(0), num_updates=3, chunk_size=1).state
    assert x.sharding == sharding and total == 24
"""


def test_a_partly_sharded_state_keeps_its_sharding_and_compiles_once():
    done = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stderr.count("Compiling jit(chunk)") == 2


@pytest.mark.parametrize("outputs", [["csv"], ["jsonl"], []])
def test_continuing_twice_from_one_state_is_refused(tmp_path, outputs):
    options = {"out": tmp_path, "outputs": outputs}
    half = run(play, new_game(), num_updates=10, **options).state
    run(play, half, start=10, num_updates=20, **options)
    with pytest.raises(FileExistsError, match="beyond update 10"):
        run(play, half, start=10, num_updates=20, **options)
    assert len(logs.load_results(tmp_path)) == len(returns_by_hand(jax.random.key(0), 20))


def test_an_update_that_drains_is_told(tmp_path):
    def update(state, key):
        return {"monitor": monitor.drain(play(state, key)[0]["monitor"])[0]}, {}

    with pytest.warns(UserWarning, match="episodes that update drains") as seen:
        run(update, new_game(), num_updates=20, chunk_size=2, out=tmp_path)
    assert [warning.filename for warning in seen] == [__file__]


def test_logging_may_begin_after_the_monitor_has_overflowed(tmp_path):
    half = run(play, new_game(), num_updates=20).state
    with pytest.warns(UserWarning, match="from before this call"):
        run(play, half, start=20, num_updates=30, out=tmp_path)
    before, expected = (returns_by_hand(jax.random.key(0), n) for n in (20, 30))
    found = logs.load_results(tmp_path)["r"]
    np.testing.assert_allclose(found, expected[len(before) - 8 :], rtol=1e-6)


def test_several_monitors_are_all_named(tmp_path, capsys):
    def update(state, key):
        return {**state, "train": play({"monitor": state["train"]}, key)[0]["monitor"]}, {}

    state = dict.fromkeys(["train", "eval"], new_game()["monitor"])
    run(update, state, num_updates=10, out=tmp_path, progress=True)
    sizes = {name: len(episodes) for name, episodes in logs.load_runs(tmp_path).items()}
    assert sizes == {"eval": 0, "train": len(returns_by_hand(jax.random.key(0), 10))}
    assert "train return" in capsys.readouterr().err
    assert (tmp_path / "learning_curve.png").exists()


@pytest.mark.parametrize("wide", [2**31, -(2**70), np.int64(2**40 + 7), np.array([2**32])])
def test_a_host_integer_is_never_wrapped(wide):
    with pytest.raises(ValueError, match=r"^state\['n'\] does not fit in int32"):
        run(lambda state, _: (state, {}), {"n": wide}, num_updates=1)
    with pytest.raises(ValueError, match=r"update's state\['n'\] does not fit in int32"):
        run(lambda state, _: ({"n": wide}, {}), {"n": 0}, num_updates=1)
    with pytest.raises(ValueError, match=r"update's metrics\['n'\] does not fit in int32"):
        run(lambda state, _: (state, {"n": wide}), 0, num_updates=1)


@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [("uint8", 255, 300), ("uint32", 0, -1), ("bool", 1, 2), ("float16", -np.inf, 1e6)],
)
@pytest.mark.parametrize("make", [lambda x: x, functools.partial(jnp.full, 2)])
def test_a_weak_number_must_fit_the_dtype_that_it_takes(dtype, fits, does_not, make):
    def update(state, key):
        return {"n": state["n"].astype(dtype)}, {}

    np.testing.assert_array_equal(run(update, {"n": make(fits)}, num_updates=1).state["n"], fits)
    with pytest.raises(ValueError, match=rf"state\['n'\] does not fit in {dtype}"):
        run(update, {"n": make(does_not)}, num_updates=1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("raw_batch", [False, True])
def test_every_kind_of_key_is_folded_with_the_update(impl, raw_batch):
    def data(key):
        return key if raw_batch else jax.random.key_data(key)

    def by_hand(key):
        return sum(data(jax.random.fold_in(key, i)) for i in range(12))

    with jax.default_prng_impl(impl if raw_batch else "threefry2x32"):
        key = jax.random.split(jax.random.PRNGKey(3)) if raw_batch else jax.random.key(3, impl=impl)
        expected = np.stack([by_hand(k) for k in key]) if raw_batch else by_hand(key)
        for size in (1, 3, 12):
            zeros = jnp.zeros_like(data(key))
            result = run(
                lambda s, k: (s + data(k), {}), zeros, key, num_updates=12, chunk_size=size
            )
            np.testing.assert_array_equal(result.state, expected)


def test_a_chunk_ends_at_every_multiple_of_its_size(tmp_path):
    ends = []
    options = {"chunk_size": 25, "callback": lambda result: ends.append(result.num_updates)}
    for total in (37, 110):
        run(play, new_game(capacity=32), num_updates=total, out=tmp_path, resume=True, **options)
    assert {25, 37, 50, 75, 100, 110} < set(ends)  # the monitor ends other chunks
    ends.clear()
    run(walk, jnp.float32(0), start=7, num_updates=110, **options)
    assert ends == [25, 50, 75, 100, 110]


def test_a_state_that_ran_out_of_memory_raises():
    """JAX reports it only once the array is waited for."""

    @jax.jit  # Drawing this many numbers at once crashes the compiler of JAX 0.11.
    def huge(key):
        return jax.random.bits(key, (2**24, 1), "uint8") + jax.random.bits(key, (1, 2**24), "uint8")

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        run(lambda s, _: (s, {}), huge(jax.random.key(0)), num_updates=1, donate=True)
