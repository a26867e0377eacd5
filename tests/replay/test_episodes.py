"""How often goals, episodes and windows are drawn. `test_model.py` checks what they hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxroll import Transition, replay
from tests.replay.samplers.test_draws import DRAWS, KEY, assert_frequencies
from tests.replay.test_compiled import mesh_and_specs
from tests.support import at

# The ring holds times 4 to 23. Both environments have lost the start of their oldest episode.
ENDS = [[5, 6, 16, 20], [12, 15, 23]]
TIME, ENV = np.indices((24, 2), np.int32)
DONE = np.stack([np.isin(np.arange(24), ends) for ends in ENDS], 1)
STEPS = Transition(TIME, 2 * TIME + ENV, None, DONE & (ENV == 0), DONE & (ENV == 1), TIME + 1)


@pytest.fixture(scope="module")
def buf():
    empty = replay.init(at(STEPS, 0, 0), capacity=40, num_envs=2, track_episodes=True)
    return replay.extend(empty, STEPS)


@pytest.mark.parametrize(
    ("strategy", "gamma", "times"),
    [
        ("episode", None, range(7, 17)),
        ("future", None, range(10, 17)),
        *(("future", gamma, range(10, 17)) for gamma in (0.0, 0.6, 1 - 1e-7, 1.0)),
    ],
)
def test_goals(buf, strategy, gamma, times):
    goals = replay.sample_goals(buf, KEY, np.full(DRAWS, 20), strategy=strategy, gamma=gamma)
    weights = (1 if gamma is None else gamma) ** np.arange(len(times))
    if gamma == 0:
        assert (goals.data.obs == 10).all()
    else:
        assert_frequencies(goals.data.obs, np.array(times), weights)
    expected = (weights / weights.sum())[np.asarray(goals.data.obs) - times[0]]
    np.testing.assert_allclose(goals.probability, expected, rtol=1e-4)


@pytest.mark.parametrize("gamma", [-0.1, 1.5, np.nan])
def test_a_gamma_out_of_range_gives_no_goal(buf, gamma):
    def draw(gamma):
        return replay.sample_goals(buf, KEY, np.full(DRAWS, 20), gamma=gamma)

    if not np.isnan(gamma):
        with pytest.raises(ValueError, match="gamma must be from 0 to 1"):
            draw(gamma)
    goals = jax.jit(draw)(gamma)
    assert not goals.valid.any() and not goals.probability.any()


@pytest.mark.parametrize("stratified", [False, True])
def test_whole_episodes_are_equally_likely(buf, stratified):
    batch = replay.sample_episodes(buf, KEY, DRAWS, max_steps=10, stratified=stratified)
    assert_frequencies(batch.data.action[0], np.array([12, 14, 34, 27, 33]))
    assert not stratified or set(np.unique(batch.index, return_counts=True)[1]) == {DRAWS // 5}


def test_windows_within_episodes(buf):
    batch = replay.sample_sequences(buf, KEY, DRAWS, length=4, within_episode=True)
    # The first time and the length of each episode, but for two parts that are too short.
    episodes = [[(6, 1), (7, 10), (17, 4)], [(4, 9), (13, 3), (16, 8)]]
    weights = {
        2 * (first + i) + env: length / max(length - 3, 1)
        for env in (0, 1)
        for first, length in episodes[env]
        for i in range(max(length - 3, 1))
    }
    assert_frequencies(batch.index, np.array(list(weights)), list(weights.values()))


def test_shards_draw_different_goals():
    steps = jax.tree.map(lambda x: np.tile(x[:, :1], 4), STEPS)
    buf = replay.init(at(steps, 0, 0), capacity=96, num_envs=4, track_episodes=True)
    mesh, specs, buf = mesh_and_specs(replay.extend(buf, steps))
    draw = jax.shard_map(
        lambda buf: replay.sample_goals(buf, KEY, jnp.full((1, 32), 7), axis_name="d").index,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P("d"),
    )
    assert len(np.unique(jax.jit(draw)(buf), axis=0)) == 4


def test_weights_make_up_for_shards_with_fewer_episodes():
    time, env = np.indices((12, 4), np.int32)
    ends = (time + 1) % np.array([[1, 2, 6, 99]]) == 0
    steps = Transition(time, env, None, ends, ends, time + 1)
    buf = replay.init(at(steps, 0, 0), capacity=48, num_envs=4, track_episodes=True)
    mesh, specs, buf = mesh_and_specs(replay.extend(buf, steps))
    draw = jax.shard_map(
        lambda buf: replay.sample_episodes(buf, KEY, 1, max_steps=6, axis_name="d").weight,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P("d"),
    )
    np.testing.assert_allclose(jax.jit(draw)(buf), [1, 6 / 12, 2 / 12, 0], rtol=1e-6)


def test_without_next_obs_only_flags_end_episodes():
    steps = STEPS.replace(next_obs=None)
    buf = replay.init(at(steps, 0, 0), capacity=40, num_envs=2, track_episodes=True)
    assert tuple(replay.episode_bounds(replay.extend(buf, steps), 20)) == (3, 6, True)


def test_a_ring_of_one_step():
    buf = replay.init(at(STEPS, 0, 0), capacity=1, track_episodes=True)
    whole = []
    for t in range(4, 8):
        buf = replay.add(buf, at(STEPS, t, 0))
        whole.append(replay.sample_episodes(buf, KEY, 1, max_steps=2).valid[:, 0].tolist())
    assert whole == [[False, False], [False, False], [True, False], [False, False]]


def test_adding_fields_keeps_the_episodes(buf):
    assert tuple(replay.episode_bounds(replay.add_fields(buf, {"info": 0.0}), 20)) == (3, 6, True)
    pairs = replay.init(
        Transition({"a": 0}, 0, 0, True, True, {"a": 0}), capacity=2, track_episodes=True
    )
    with pytest.raises(ValueError, match="cannot add fields to obs"):
        replay.add_fields(pairs, {"obs": {"b": 0}})


@pytest.mark.parametrize(
    "call",
    [
        lambda buf: replay.episode_bounds(buf, 0),
        lambda buf: replay.sample_goals(buf, KEY, 0),
        lambda buf: replay.sample_episodes(buf, KEY, 1, max_steps=2),
        lambda buf: replay.sample_sequences(buf, KEY, 1, length=2, within_episode=True),
    ],
)
def test_episodes_must_be_tracked(call):
    with pytest.raises(ValueError, match=r"needs a buffer made with .*track_episodes=True"):
        call(replay.init(at(STEPS, 0, 0), capacity=4))


def test_bad_arguments(buf):
    with pytest.raises(ValueError, match=r"track_episodes needs .* alike, got int32\[\] and int8"):
        replay.init(at(STEPS, 0, 0).replace(next_obs=np.int8(0)), capacity=4, track_episodes=True)
    with pytest.raises(ValueError, match=r"Did you mean 'future'"):
        replay.sample_goals(buf, KEY, 0, strategy="futur")
    with pytest.raises(ValueError, match="gamma only applies with strategy='future'"):
        replay.sample_goals(buf, KEY, 0, strategy="final", gamma=0.9)
    with pytest.raises(TypeError, match="track_episodes needs its flags"):
        replay.init({"x": 0}, capacity=4, track_episodes=True)
