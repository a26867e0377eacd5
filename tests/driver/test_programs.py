"""A run compiles nothing that an earlier one did, and never runs what has been edited since."""

import gc
import subprocess
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import collector, logs, monitor, sharding
from jaxroll.driver import _programs
from tests.driver.test_resume import no_plots
from tests.driver.test_run import new_game, play, returns_by_hand, run
from tests.support import compilations, stop_with_chance, walk

__all__ = ["no_plots"]

RATE = 1.0


def once(function, x=1.0, **options):
    """Returns `function(x)`, as the driver computes it."""
    state = np.full(3, x, np.float32)
    return run(lambda x, _: (function(x), {}), state, num_updates=1, **options).state.tolist()


def test_a_second_run_compiles_nothing(tmp_path, both_sides):
    def trial(seed, rate, num_updates):
        def update(state, key):
            x, rate, game = state
            game, metrics = play(game, key)
            return (x + jax.nn.relu(rate), rate, game), metrics

        key = jax.random.key(seed)
        state = (np.float32(seed), np.float32(rate), new_game())
        options = {"out": tmp_path / str(seed), "evaluate": lambda state, _: {"x": 2 * state[0]}}
        with compilations(lowerings=True) as names:
            result = run(update, state, key, num_updates=num_updates, **options)
        assert result.evaluation == {"x": 2 * (seed + rate * num_updates)}
        found = logs.load_results(options["out"])["r"]
        np.testing.assert_allclose(found, returns_by_hand(key, num_updates), rtol=1e-6)
        return names

    assert trial(0, 1, 5)
    assert trial(1, 3, 130) == []  # with another default `log_every`
    assert logs.load_progress(tmp_path / "1")["step"].tolist() == list(range(0, 131, 2))


def test_nor_does_one_that_collects_on_several_devices(both_sides):
    mesh = jax.make_mesh((2,), ("env",))

    def init():
        return collector.init(walk(), jax.random.key(0), num_envs=2), monitor.init(num_envs=2)

    def trial():
        def update(state, key):
            col, steps = collector.collect(
                state[0], walk(), stop_with_chance, 0.5, key, num_steps=3
            )
            return (col, monitor.extend(state[1], steps)), {}

        parallel = sharding.data_parallel(update, state, mesh=mesh)
        with compilations(lowerings=True) as names:
            run(parallel, state, num_updates=3)
        return names

    state = sharding.create(init, mesh=mesh)
    assert trial()
    assert trial() == []


def test_edited_globals_helpers_and_objects_are_seen(monkeypatch):
    model = types.SimpleNamespace(shift=0.0, helper=jnp.negative)

    def update(x, _):
        return model.helper(x * RATE) + model.shift, {}

    def outcome():
        options = {"num_updates": 1, "evaluate": lambda x, _: {"y": update(x, None)[0]}}
        result = run(update, np.float32(3), **options)
        return result.state, result.evaluation["y"]

    assert outcome() == (-3, 3)
    monkeypatch.setitem(globals(), "RATE", 2.0)
    assert outcome() == (-6, 12)
    model.shift = 1.0
    assert outcome() == (-5, 11)
    model.helper = jnp.abs
    assert outcome() == (7, 15)


def times(factor):
    return lambda x: x * factor


def custom(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda x, dx: (function(*x), dx[0]))
    return wrapped


NESTINGS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x[0] < 0, jnp.sin, f, x),
    "checkpoint": lambda f: jax.checkpoint(f, policy=lambda *_, **__: True),
    "custom_jvp": custom,
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_closed_over_values_count_by_their_bits_at_any_depth(nesting):
    def outcome(factor):
        return once(NESTINGS[nesting](times(factor)))

    table = np.float32([1, 2, 3])
    assert outcome(jnp.asarray(table.copy())) == [1, 2, 3]
    with compilations(lowerings=True) as names:
        assert outcome(jax.device_put(table.copy())) == [1, 2, 3]
    assert names == []
    assert outcome(table) == [1, 2, 3]
    table[2] = 4
    assert outcome(table) == [1, 2, 4]
    assert np.signbit([outcome(0.0)[0], outcome(-0.0)[0]]).tolist() == [False, True]


def test_the_order_of_operands_and_an_operations_settings_count():
    assert once(lambda x: x - x * x, 3) == [-6] * 3
    assert once(lambda x: x * x - x, 3) == [6] * 3
    assert once(lambda x: jax.lax.cumsum(x)) == [1, 2, 3]
    assert once(lambda x: jax.lax.cumsum(x, reverse=True)) == [3, 2, 1]


def test_an_edited_derivative_is_seen():
    def gradient(slope):
        function = jax.custom_vjp(lambda x: x.sum())
        function.defvjp(lambda x: (x.sum(), x), lambda x, g: (slope * g * x,))
        return jax.grad(function)

    assert [once(gradient(slope))[0] for slope in (2.0, 5.0)] == [2, 5]


def test_names_and_static_fields_are_those_of_the_new_run():
    def outcome(name):
        return run(lambda s, _: (s, {name: s[name]}), {name: 1.0}, num_updates=1)

    assert list(outcome("a").metrics) == ["a"]
    result = outcome("b")
    assert list(result.metrics) == list(result.state) == ["b"]


def test_each_run_calls_its_own_callbacks(both_sides, quick_gc):
    def trial(shift):
        seen = []

        @jax.jit
        def inner(x):
            jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
            return jax.pure_callback(lambda x: x + np.float32(shift), x, x)

        def update(x, _):
            x = jax.lax.cond(x < 0, jnp.sin, inner, inner(x))
            return jax.pure_callback(lambda x: x * np.float32(shift), x, x), {}

        with compilations(lowerings=True) as names:
            result = run(update, np.float32(0), num_updates=2)
        return float(result.state), seen, names, weakref.ref(inner)

    state, seen, _, inner = trial(1)
    assert (state, seen) == (4, [0, 1, 2, 3])
    assert trial(2)[:3] == (24, [0, 2, 8, 10], [])
    gc.collect()
    assert inner() is None
    assert len(seen) == 4


def test_each_run_writes_to_its_own_ref():
    def trial():
        calls = jax.new_ref(jnp.int32(0))

        def update(x, _):
            calls[...] += 1
            return x, {}

        run(update, 0, num_updates=3)
        return calls[...]

    assert trial() == trial() == 3


def test_jax_s_settings_count():
    def draw():
        def update(_, key):
            return jax.random.bits(key, (4,), "uint32"), {}

        expected = update(None, jax.random.fold_in(jax.random.key(0), 0))[0].tolist()
        assert run(update, np.zeros(4, np.uint32), num_updates=1).state.tolist() == expected
        return expected

    with jax.threefry_partitionable(False):
        old = draw()
    assert draw() != old
    once(jnp.negative)
    with jax.default_device(jax.devices()[1]):
        assert run(lambda x, _: (-x, {}), np.ones(3, "float32"), num_updates=1).state.device.id == 1
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        run(
            lambda x, _: (x, {"y": jnp.log(-x)}),
            1.0,
            num_updates=1,
            evaluate=lambda x, _: {"y": jnp.log(-x)},
        )
    with jax.disable_jit():
        assert once(jnp.negative) == [-1] * 3


def test_an_update_may_move_a_state_that_had_no_place(both_sides):
    split = jax.NamedSharding(
        jax.make_mesh((3,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )

    def update(x, _):
        return jax.lax.with_sharding_constraint(x + 1, split), {}

    result = run(update, np.zeros(3, np.float32), num_updates=3, chunk_size=1)
    assert result.state.tolist() == [3] * 3


@pytest.mark.parametrize("make", [np.float32, jnp.array])
def test_no_array_of_the_user_s_is_kept(monkeypatch, make, quick_gc):
    def trial(table):
        state = jnp.ones(3)
        with compilations(lowerings=True) as names:
            result = run(lambda x, _: (x * table, {}), state, num_updates=1, donate=True)
        return names, [weakref.ref(x) for x in (table, state, result.state)]

    _, arrays = trial(make([1.0, 2.0, 7.0]))
    gc.collect()
    assert [x() for x in arrays] == [None] * 3
    # A large one lives on within the executable, which therefore goes with it.
    monkeypatch.setattr(_programs, "_LARGE_BYTES", 8)
    table = make([1.0, 2.0, 8.0])
    assert trial(table)[0]
    gc.collect()
    assert trial(table)[0] == []
    del table
    gc.collect()
    assert _programs._large.cache_info().currsize == 0


def test_only_recent_programs_are_kept():
    def compiles(factor):
        with compilations(lowerings=True) as names:
            _programs.Program(lambda x: (x * factor,), {})(np.float32(1))
        return bool(names)

    assert all(map(compiles, range(100, 117)))
    assert (compiles(101), compiles(100)) == (False, True)


def test_compiler_options_reach_the_update_and_the_evaluation(tmp_path, both_sides):
    options = {"evaluate": lambda x, _: {"x": x[0]}}
    once(jnp.negative, **options)
    flags = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True}
    assert once(jnp.negative, compiler_options=flags, **options) == [-1] * 3
    dumped = {path.name.split(".")[1]: path for path in tmp_path.glob("*before_optimizations.txt")}
    assert "jit_evaluate" in dumped
    assert any("negate" in path.read_text() for path in dumped.values())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compiler_options": "--xla_dump_to=x"}, TypeError, "must be a dict"),
        ({"compiler_options": {"xla_dump_to": ["x"]}}, TypeError, "'xla_dump_to': "),
        ({"compiler_options": {"xla_no_such_flag": 1}}, ValueError, "refuses.*xla_no_such_flag"),
        ({"compiler_options": {"xla_dump_hlo_as_text": "maybe"}}, ValueError, "XLA refuses"),
        ({"compiler_options": {"xla_dump_to": "x"}, "compile": False}, ValueError, "compile=False"),
    ],
)
def test_bad_compiler_options_are_refused_before_anything_is_written(
    tmp_path, options, error, message
):
    with pytest.raises(error, match=message):
        once(jnp.negative, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


SCRIPT = """
import sys
import jax
jax.config.update("jax_enable_compilation_cache", True)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from jaxroll._core import platforms
from tests.driver.test_run import new_game, play, run
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
for side in (None, "cuda"):
    with platforms.forced(side):
        update = lambda s, key: ((s[0] + 1, play(s[1], key)[0]), {"x": s[0]})
        evaluate = lambda s, key: {"x": s[0]}
        run(update, (0.0, new_game()), num_updates=int(sys.argv[2]), evaluate=evaluate)
print(*(sum(x.endswith(end) for x in events) for end in ("backend_compile_duration", "cache_hits")))
jax.clear_caches()
from jaxroll.driver import _programs
assert _programs._small.cache_info().currsize == 0
"""


@pytest.mark.slow
def test_a_second_process_finds_everything_in_the_persistent_cache(tmp_path):
    for updates in ("3", "200"):
        command = [sys.executable, "-c", SCRIPT, tmp_path, updates]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
    asked, found = map(int, done.stdout.split())
    assert asked == found > 0
