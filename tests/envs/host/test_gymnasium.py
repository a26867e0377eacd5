import contextlib
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from jax.sharding import AxisType

from jaxroll import Transition, actors, collector, envs, monitor
from tests.envs.support import always, assert_as_alone, assert_same, run

LENGTHS = (1, 2, 5)
KEY = jax.random.key(0)
# The workers never call JAX, so forking after it has started is safe here.
FORKS = pytest.mark.filterwarnings(r"ignore:os.fork\(\) was called", "ignore:.*use of fork")


class Counting(gymnasium.Env):
    """Sees 100 * episode + time. Even episodes terminate, and odd ones are truncated."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, length, reuse=False):
        self.length, self.reuse, self.array = length, reuse, np.zeros(1)

    def observe(self):
        self.array[0] = 100 * self.episode + self.time
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = 0 if seed is not None else getattr(self, "episode", 0) + 1, 0
        return self.observe(), {"time": -1}

    def step(self, action):
        self.time += 1
        over, odd = self.time == self.length, self.episode % 2 == 1
        info = {"time": self.time, "more": {"action": int(action)}} | (
            {"end": np.True_} if over else {}
        )
        return self.observe(), 10.0 + action, over and not odd, over and odd, info


class Mine(VectorWrapper):
    """Nothing is known of what it does with a partial reset."""


def counting(mode="NextStep", kind=SyncVectorEnv, reuse=False, **options):
    makers = [functools.partial(Counting, length, reuse) for length in LENGTHS]
    return kind(makers, autoreset_mode=mode, **options)


def remembering(params, obs, key, carry):
    return obs[:, 0].astype(jnp.int32) % 3, {"carry": carry}, carry + 1


def expected(num_steps):
    episode, time = np.divmod(np.arange(num_steps)[:, None], LENGTHS)
    obs, over = 100 * episode + time, time + 1 == np.array(LENGTHS)
    return Transition(
        obs=obs[..., None],
        action=obs % 3,
        reward=9.0 + obs % 3,
        terminated=over & (episode % 2 == 0),
        truncated=over & (episode % 2 == 1),
        next_obs=obs[..., None] + 1,
        extras={"carry": 7 + time},
        info={"time": time + 1, "more": {"action": obs % 3 - 1}, "end": over},
    )


def assert_exact(vector, *, lags=False):
    with contextlib.closing(vector):
        env = envs.from_gymnasium(vector, info_keys=("time", "more", "end"), run_ahead=lags)
        col, parts = collector.init(env, KEY, num_envs=3, carry=7), []
        for num_steps in (4, 1, 1, 7):
            col, steps = collector.collect(col, env, remembering, None, KEY, num_steps=num_steps)
            parts.append(steps)
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), *parts), expected(13))
    if not lags:
        assert_same((col.obs, col.carry), (expected(14).obs[13], expected(14).extras["carry"][13]))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_is_exact_although_all_arrays_are_reused(mode):
    vector = counting(mode, reuse=True, copy=False)
    counting("SameStep")  # overwrites the metadata that the first one shares
    assert_exact(vector)
    assert vector.autoreset_mode == mode


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_is_exact_through_a_vector_wrapper(mode):
    vector = wrappers.vector.ClipReward(counting(mode, reuse=True, copy=False), 0, 99)
    assert_exact(VectorWrapper(vector))


class Foreign(gymnasium.vector.VectorEnv):
    """Another package's vector class."""

    def __init__(self, **metadata):
        own = counting(*metadata.values())
        self.metadata, self.num_envs, self.reset, self.step = metadata, 3, own.reset, own.step
        self.single_observation_space = own.single_observation_space
        self.single_action_space = own.single_action_space


@pytest.mark.parametrize(
    "make", [lambda: Mine(counting(copy=False)), lambda: Foreign(autoreset_mode="NextStep")]
)
def test_environments_run_ahead_only_if_that_is_meant(make):
    with pytest.raises(ValueError, match=r"would run ahead.*run_ahead=True"):
        envs.from_gymnasium(make())
    assert_exact(make(), lags=True)


def test_a_vector_class_must_say_when_it_resets():
    with pytest.raises(ValueError, match=r"Foreign does not say when.*autoreset_mode"):
        envs.from_gymnasium(Foreign(), run_ahead=True)
    assert_exact(Foreign(autoreset_mode="SameStep"))


@pytest.mark.suites
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_supersuits_vectors_are_refused():
    import pettingzoo
    import supersuit

    class Pair(pettingzoo.ParallelEnv):
        metadata, render_mode, possible_agents = {}, None, ("a", "b")
        observation_space = action_space = staticmethod(lambda agent: Counting.action_space)

    one = supersuit.pettingzoo_env_to_vec_env_v1(Pair())
    for vector in (one, supersuit.concat_vec_envs_v1(one, 2)):
        with pytest.raises(TypeError, match=r"SuperSuit.*SyncVectorEnv"):
            envs.from_gymnasium(vector, run_ahead=True)


def test_large_observations_wait_for_the_next_collect_if_they_run_ahead():
    def widen(obs):
        return {"large": np.tile(obs, 2048) + np.arange(2048), "small": obs}

    def policy(params, obs, key, carry):
        return remembering(params, obs["small"], key, carry)

    space = spaces.Dict(
        large=spaces.Box(0, np.inf, (2048,), float), small=Counting.observation_space
    )
    makers = [lambda n=n: wrappers.TransformObservation(Counting(n), widen, space) for n in LENGTHS]
    env = envs.from_gymnasium(Mine(SyncVectorEnv(makers, copy=False)), run_ahead=True)
    col, parts = collector.init(env, KEY, num_envs=3, carry=7), []
    for num_steps in (9, 1, 1, 7, 2):
        col, steps = collector.collect(col, env, policy, None, KEY, num_steps=num_steps)
        parts.append(steps)
    small = expected(20)
    wanted = small.replace(obs=widen(small.obs), next_obs=widen(small.next_obs), info=None)
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), *parts), wanted)


@pytest.mark.parametrize("threads", [False, True], ids=["collector", "pool"])
def test_large_observations_stay_whole_for_as_long_as_they_are_held(threads):
    def make(n):
        space = spaces.Box(0, np.inf, (2**14,), np.float32)
        return wrappers.TransformObservation(Counting(n), lambda x: np.tile(x, 2**14), space)

    def policy(params, obs, key):
        return obs[:, 0].astype(jnp.int32) % 3, None

    def vector(*lengths):
        return envs.from_gymnasium(SyncVectorEnv([lambda n=n: make(n) for n in lengths]))

    def collected():
        if threads:
            both = [vector(*LENGTHS[:2]), vector(LENGTHS[2])]
            with actors.Pool(both, policy, None, KEY, num_steps=2) as pool:
                yield from (pool.collect(None) for _ in range(12))
            return
        env = vector(*LENGTHS)
        col = collector.init(env, KEY, num_envs=3)
        for _ in range(12):
            col, steps = collector.collect(col, env, policy, None, KEY, num_steps=2)
            yield steps

    # The others are dropped, so their memory is used again. Some are held only by a NumPy view.
    held = {
        i: steps.obs if i % 2 else np.asarray(steps.obs)[..., ::2]
        for i, steps in enumerate(collected())
        if i % 3 == 0
    }
    for i, obs in held.items():
        assert (np.asarray(obs) == expected(24).obs[2 * i : 2 * i + 2]).all()


@pytest.mark.parametrize("threads", [False, True], ids=["collector", "pool"])
def test_extras_keep_their_types_and_values(threads):
    def policy(params, obs, key):
        x = obs[:, 0].astype(jnp.int32)
        pair = jnp.stack([x % 8, -(x % 8)], 1)
        extras = {dtype: pair.astype(dtype) for dtype in dtypes}
        return x % 3, extras | {"empty": pair[:, :0], "key": jax.vmap(jax.random.key)(x)}

    dtypes = "bool", "bfloat16", "float8_e4m3fn", "int4", "int8", "complex64"
    env = envs.from_gymnasium(counting())
    if threads:
        with actors.Pool(env, policy, None, KEY, num_steps=6) as pool:
            found = pool.collect(None).extras
    else:
        col = collector.init(env, KEY, num_envs=3)
        found = collector.collect(col, env, policy, None, KEY, num_steps=6)[1].extras
    x = expected(6).obs
    pair = np.concatenate([x % 8, -(x % 8)], -1).astype(np.int32)
    for name, wanted in {"empty": pair[..., :0], **{d: pair.astype(d) for d in dtypes}}.items():
        np.testing.assert_array_equal(np.asarray(found[name]), wanted, strict=True)
    assert found["key"].dtype == KEY.dtype
    assert_same(jax.random.key_data(found["key"]), np.concatenate([0 * x, x], -1))


@FORKS
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_is_exact_in_subprocesses(mode, shared_memory):
    vector = counting(mode, AsyncVectorEnv, shared_memory=shared_memory, copy=False)
    if shared_memory or mode != AutoresetMode.NEXT_STEP:
        assert_exact(vector)
    else:
        with contextlib.closing(vector), pytest.raises(ValueError, match="Use shared_memory=True"):
            envs.from_gymnasium(vector)


@FORKS
def test_a_last_observation_that_a_worker_overwrites_is_refused():
    with pytest.raises(ValueError, match=r"reset writes into.*Leave out autoreset_mode"):
        assert_exact(counting("SameStep", AsyncVectorEnv, reuse=True))

    class Blind(Counting):  # Its last observation equals its next first one, rightly.
        def observe(self):
            return self.array

    vector = AsyncVectorEnv([lambda: Blind(2)], autoreset_mode="SameStep")
    with contextlib.closing(vector):
        assert run(envs.from_gymnasium(vector), num_envs=1)[1].done.sum() == 4


@pytest.mark.parametrize("current", [False, True], ids=["params", "set_mesh"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_params_may_be_on_a_mesh(kind, current):
    def policy(params, obs, key, carry):
        return remembering(None, obs * params, key, carry)

    mesh = jax.sharding.Mesh(jax.devices()[2:4], ("env",), (kind,))
    params, parts = jax.device_put(1.0, jax.NamedSharding(mesh, jax.P())), []
    env = envs.from_gymnasium(counting())
    with jax.set_mesh(mesh if current else None):
        col = collector.init(env, KEY, num_envs=3, carry=7)
        for _ in range(2):
            col, steps = collector.collect(col, env, policy, params, KEY, num_steps=3)
            parts.append(steps)
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), *parts), expected(6).replace(info=None))


def test_steps_are_jax_arrays_with_jit_disabled():
    env = envs.from_gymnasium(counting())
    with jax.disable_jit():
        col = collector.init(env, KEY, num_envs=3, carry=7)
        col, steps = collector.collect(col, env, remembering, None, KEY, num_steps=3)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves((col, steps)))
    assert_same(steps, expected(3).replace(info=None))


def test_the_native_cartpole_follows_the_single_environment():
    env = envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 3))
    _, steps = run(env, always(1), num_steps=30)
    single = gymnasium.make("CartPole-v1").unwrapped
    for t, i in np.ndindex(30, 3):
        single.reset()
        single.state = steps.obs[t, i]
        got = steps.next_obs[t, i], steps.reward[t, i], steps.terminated[t, i]
        assert_same(got, single.step(1)[:3], tolerance=1e-5)
    starts = steps.obs[1:][steps.terminated[:-1]]
    assert len(starts) >= 6 and np.abs(starts).max() <= 0.05


def test_the_key_seeds_the_environments():
    env = envs.from_gymnasium(gymnasium.make_vec("Pendulum-v1", 3))
    first, again, other = (run(env, seed=seed)[1] for seed in (0, 0, 1))
    assert_same(first, again)
    assert (first.obs != other.obs).all()
    assert len(np.unique(first.action)) == first.action.size


class Echo(gymnasium.Env):
    """Observes its action."""

    observation_space = action_space = spaces.Dict(
        a=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.MultiBinary(2)]),
        b=spaces.Box(-1, 1, (2,), np.float32),
        c=spaces.Box(2, 4, (1,), np.uint8),
    )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0, True, False, {}


@pytest.mark.parametrize("wrap", [lambda vector: vector, VectorWrapper])
def test_structured_spaces(wrap):
    env = envs.from_gymnasium(wrap(SyncVectorEnv([Echo] * 3, autoreset_mode="SameStep")))
    _, steps = run(env)
    (choices, bits), b, c = steps.action["a"], steps.action["b"], steps.action["c"]
    assert_same(steps.next_obs, {"a": (choices + np.array([5, 0]), bits), "b": b, "c": c + 2})
    assert set(c.ravel()) == {0, 1, 2} and steps.next_obs["c"].dtype == np.uint8


@pytest.mark.parametrize("x64", [False, True])
def test_example_matches_the_steps_and_leaves_the_environment_alone(x64):
    def policy(params, obs, key):
        return jnp.zeros(3, int), jax.random.split(key, 3)

    with jax.enable_x64(x64):
        env = envs.from_gymnasium(counting(), info_keys=["time"])
        col = collector.init(env, jax.random.PRNGKey(0), num_envs=3)
        example = collector.example(env, policy, None)
        _, steps = collector.collect(col, env, policy, None, KEY, num_steps=2)
    types = jax.tree.map(lambda x: ((2, 3, *x.shape), x.dtype), example)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), steps) == types
    assert steps.obs.dtype == (np.float64 if x64 else np.float32)


@pytest.mark.parametrize("wrap", [lambda vector: vector, Mine])
def test_whole_episodes(wrap):
    env = envs.from_gymnasium(wrap(counting()), run_ahead=True)
    records = collector.evaluate(env, always(2), None, KEY, num_episodes=5, max_steps=4)
    assert records.length.tolist() == [1, 2, 4, 1, 2]
    assert records.episode_return.tolist() == [11, 22, 44, 11, 22]
    assert records.complete.tolist() == [True, True, False, True, True]
    records = collector.evaluate(env, always(2), None, KEY, num_episodes=2, max_steps=4)
    assert records.length.tolist() == [1, 2]

    options = {"num_episodes": 3, "max_steps": 6, "carry": 7}
    batch = jax.device_get(collector.collect_episodes(env, remembering, None, KEY, **options))
    assert batch.obs[:, 1, 0].tolist() == [0, 1, 2, 0, 0, 0, 0]
    assert batch.extras["carry"][:, 2].tolist() == [7, 8, 9, 10, 11, 0]


class Levels(gymnasium.Env):
    """Takes its next level at each reset, whatever the seed, and pays its number. 1 leaves it."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, index):
        self.level = index - 2

    def reset(self, *, seed=None, options=None):
        self.level, self.time = self.level + 2, 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.time += 1
        over = bool(action) or self.time == 5
        return np.float32([self.level]), self.level * (self.time == 1), over, False, {}


@FORKS
@pytest.mark.parametrize(
    ("kind", "mode", "wrap"),
    [
        (SyncVectorEnv, "NextStep", None),
        (SyncVectorEnv, "NextStep", Mine),
        (SyncVectorEnv, "SameStep", Mine),
        (SyncVectorEnv, "Disabled", Mine),
        (AsyncVectorEnv, "NextStep", None),
        (AsyncVectorEnv, "SameStep", None),
    ],
)
def test_a_slow_and_a_fast_policy_are_shown_the_same_levels(kind, mode, wrap):
    def policy(hurries, obs, key):
        return (hurries & (obs[:, 0] % 2 == 0)).astype(jnp.int32), None

    def levels(hurries):
        vector = kind([functools.partial(Levels, i) for i in range(2)], autoreset_mode=mode)
        with contextlib.closing(vector):
            env = envs.from_gymnasium(wrap(vector) if wrap else vector, run_ahead=True)
            records = collector.evaluate(env, policy, hurries, KEY, num_episodes=4, max_steps=4)
            assert records.length.tolist() == [1 if hurries else 4, 4] * 2
            batch = collector.collect_episodes(
                env, policy, hurries, KEY, num_episodes=2, max_steps=5
            )
            return records.episode_return.tolist() + batch.obs[0, :, 0].tolist()

    wanted = [0, 1, 4, 5, 8, 9] if mode == "SameStep" else [0, 1, 2, 3, 4, 5]
    assert levels(False) == levels(True) == wanted


def test_only_the_newest_collector_may_go_on():
    vector = counting()
    env = envs.from_gymnasium(vector)

    def collect(col, policy=None):
        policy = policy or collector.random_policy(env)
        return collector.collect(col, env, policy, None, KEY, num_steps=1)[0]

    old = collector.init(env, KEY, num_envs=3)
    with pytest.raises(TypeError, match="action: expected dtype int32"):
        collect(old, always(0.5))
    new = collect(old)  # the refused action moved nothing
    with pytest.raises(ValueError, match="out of date"):
        collect(old)
    new = collect(new)
    collector.init(envs.from_gymnasium(vector), KEY, num_envs=3)
    with pytest.raises(ValueError, match="out of date"):
        collect(new)


def test_compiled_calls_are_refused():
    env = envs.from_gymnasium(counting())
    col, policy = collector.init(env, KEY, num_envs=3), collector.random_policy(env)
    calls = [
        lambda key: collector.init(env, key, num_envs=3),
        lambda key: collector.collect(col, env, policy, None, key, num_steps=1),
        lambda key: collector.evaluate(env, policy, None, key, num_episodes=3, max_steps=2),
        lambda key: collector.collect_episodes(env, policy, None, key, num_episodes=3, max_steps=2),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(functools.partial(call, KEY))()
        with pytest.raises(TypeError, match="outside jit"):
            jax.vmap(call)(KEY[None])


class Talking(Echo):
    observation_space = spaces.Text(5)


@pytest.mark.parametrize(
    ("make", "info_keys", "error", "message"),
    [
        (Echo, (), TypeError, "gymnasium.make_vec"),
        (lambda: SyncVectorEnv([Talking]), (), TypeError, "no fixed shape"),
        (lambda: SyncVectorEnv([Echo] * 2), (), ValueError, "vector of 2 environments, but 3"),
        (counting, ["tme"], ValueError, "Did you mean 'time'"),
        (counting, ["end", "nd"], ValueError, "no info 'nd': none came in 10 steps.*mean 'end'"),
    ],
)
def test_bad_input_is_named(make, info_keys, error, message):
    with pytest.raises(error, match=message):
        run(envs.from_gymnasium(make(), info_keys=info_keys))


def test_a_wrapper_that_may_leave_final_obs_behind_is_refused():
    class Doubling(VectorWrapper):
        def step(self, action):
            obs, *rest = super().step(action)
            return 2 * obs, *rest

    with pytest.raises(ValueError, match=r"Doubling may change observations.*handles_final_obs"):
        envs.from_gymnasium(VectorWrapper(Doubling(counting("SameStep"))))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_reduces_info_over_each_episode(mode):
    env = envs.from_gymnasium(counting(mode), info_keys=("time", "more", "end"))
    reduce = {"time": "sum", "more": {"action": "max"}, "end": "sum"}
    records = collector.evaluate(
        env, always(0), None, KEY, num_episodes=5, max_steps=4, reduce=reduce
    )
    info = jax.tree.map(lambda x: x.tolist(), records.info)
    assert info == {"time": [1, 3, 10, 1, 3], "more": {"action": [-1] * 5}, "end": [1, 1, 0, 1, 1]}


def test_an_entry_of_the_last_step_is_kept_with_its_episode():
    class Succeeding(Counting):
        def step(self, action):
            *step, info = super().step(action)
            return *step, {"is_success": self.episode == 1} if "end" in info else {}

    vector = SyncVectorEnv([functools.partial(Succeeding, 3)])
    env = envs.from_gymnasium(vector, info_keys=["is_success"])
    mon = monitor.init(num_envs=1, example=collector.example(env, always(0), None))
    records = monitor.recent(monitor.extend(mon, run(env, num_envs=1, num_steps=9)[1]))
    assert records.info["is_success"][records.valid].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("later", "error", "message"),
    [
        (
            0.5,
            TypeError,
            r"info\['x'\] was int32\[\] at first, which cannot hold \[0.5\].*0.0, and not 0",
        ),
        (2**40, ValueError, "does not fit in int32"),
        ("text", TypeError, "must hold numbers"),
    ],
)
def test_an_info_value_is_never_narrowed(later, error, message):
    class Changing(Counting):
        def step(self, action):
            return *super().step(action)[:-1], {"x": 0 if self.time == 1 else later}

    env = envs.from_gymnasium(SyncVectorEnv([functools.partial(Changing, 5)]), info_keys=["x"])
    with pytest.raises(error, match=message):
        run(env, num_envs=1)


@FORKS
@pytest.mark.parametrize(
    ("kind", "mode"),
    [(SyncVectorEnv, "NextStep"), (AsyncVectorEnv, "NextStep"), (AsyncVectorEnv, "SameStep")],
)
def test_an_info_value_is_not_cast_to_the_first_environments_type(kind, mode):
    class Telling(Counting):
        def step(self, action):
            return *super().step(action)[:-1], told[self.length - 1]

    told = [
        {"x": 0, "flag": False, "count": True, "more": {"pair": np.zeros(2, np.uint8)}},
        {"x": 0.75, "flag": 0.25, "count": 3, "more": {"pair": np.array([0.5, -1])}},
    ]
    vector = kind([functools.partial(Telling, n) for n in (1, 2)], autoreset_mode=mode)
    with contextlib.closing(vector):
        _, steps = run(envs.from_gymnasium(vector, info_keys=told[0]), num_envs=2, num_steps=4)
    assert_same(steps.info, jax.tree.map(lambda *x: np.array([x] * 4, float), *told))


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("wrapper", ["RecordEpisodeStatistics", "NormalizeReward"])
def test_a_vector_wrapper_whose_sums_would_be_wrong_is_refused(wrapper, mode):
    with pytest.raises(ValueError, match=f"sums of the vector wrapper {wrapper}.*single env"):
        envs.from_gymnasium(getattr(wrappers.vector, wrapper)(counting(mode)))


def test_what_a_vector_wrapper_adds_to_info_is_kept_at_every_step():
    class Levelled(VectorWrapper):
        handles_final_obs = True
        extra = {"level": np.full(3, 7, jnp.bfloat16), 0: np.zeros(3)}  # noqa: RUF012

        def reset(self, **options):
            obs, info = super().reset(**options)
            return obs, info | self.extra

        def step(self, action):
            *step, info = super().step(action)
            return *step, info | self.extra

    vector = wrappers.vector.DictInfoToList(Levelled(counting("SameStep")))
    assert (run(envs.from_gymnasium(vector, info_keys=["level"]))[1].info["level"] == 7).all()


def continuous_control(env):
    env = wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 7))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10)
    return wrappers.FrameStackObservation(env, 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_usual_wrappers_give_what_they_give_alone(mode):
    def make(mode):
        options = {"vector_kwargs": {"autoreset_mode": mode}, "wrappers": [continuous_control]}
        return gymnasium.make_vec("Pendulum-v1", 3, "sync", **options)

    steps = assert_as_alone(make(mode), make("NextStep"), lambda obs: 4 * obs[:, -1, :1], 20)
    assert steps.truncated.sum() == 6


def test_the_usual_vector_wrappers_give_what_they_give_alone():
    def make():
        vector = gymnasium.make_vec("CartPole-v1", 3, "sync", max_episode_steps=10)
        vector = wrappers.vector.RecordEpisodeStatistics(vector)
        return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(vector))

    def choose(obs):
        return (obs[:, 0] > 0).astype(np.int32)

    steps = assert_as_alone(make(), make(), choose, 90, run_ahead=True)
    assert steps.terminated.any() and steps.truncated.any()


@pytest.mark.parametrize("where", ["single", "same step", "vector"])
def test_gymnasiums_episode_statistics_come_through(where):
    def single(length):
        env = Counting(length)
        return env if where == "vector" else wrappers.RecordEpisodeStatistics(env)

    mode = "SameStep" if where == "same step" else "NextStep"
    vector = SyncVectorEnv([functools.partial(single, n) for n in LENGTHS], autoreset_mode=mode)
    if where != "single":
        wrap = wrappers.vector.RecordEpisodeStatistics if where == "vector" else VectorWrapper
        vector = wrap(vector)
    env = envs.from_gymnasium(vector, info_keys=["episode"], run_ahead=where == "vector")
    _, steps = run(env, always(1), num_steps=10)
    assert_same(steps.info["episode"]["l"], np.asarray(steps.done) * np.array(LENGTHS))
    assert_same(steps.info["episode"]["r"], 10 * steps.info["episode"]["l"])


def test_an_observation_is_never_wrapped():
    class Hashing(Counting):
        observation_space = spaces.Box(0, 2**62, (1,), np.int64)

        def observe(self):
            return np.array([2**31 - 1 + self.time])

    env = envs.from_gymnasium(SyncVectorEnv([functools.partial(Hashing, 5)]))
    col = collector.init(env, KEY, num_envs=1)
    assert col.obs == 2**31 - 1
    with pytest.raises(ValueError, match="2147483648 does not fit in int32"):
        collector.collect(col, env, collector.random_policy(env), None, KEY, num_steps=1)
