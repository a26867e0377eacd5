"""Targets of one's own, masks per agent, pooled rollouts, and the recipes of docs/targets.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxroll
from jaxroll import checkpoint, rollout
from tests.recipes import recipe
from tests.support import assert_trees_close, at, random_steps

T, N, A, KEY = 6, 4, 4, jax.random.key(0)  # as many agents as environments, to catch a mixed axis


def team_steps(seed):
    """Each agent observes its value, and `next_obs` is the next `obs` unless the episode ended."""
    s, rng = random_steps(seed, (T, N), (A,), end_rate=0.1), np.random.default_rng(seed + 1)
    obs, next_obs = rng.normal(size=(2, T, N, A)).astype(np.float32)
    next_obs[:-1] = np.where((s.terminated | s.truncated)[:-1, :, None], next_obs[:-1], obs[1:])
    return s.replace(obs=obs, next_obs=next_obs)


def python_gae(s, mask, ended, gamma, lam):
    advantage = np.zeros((T + 1, N, A))
    for t, n, a in reversed(np.argwhere(mask)):
        advantage[t, n, a] = s.reward[t, n, a] - s.obs[t, n, a]
        if not (s.terminated[t, n] or ended[t, n, a]):
            later = 0 if s.truncated[t, n] else advantage[t + 1, n, a]
            advantage[t, n, a] += gamma[a] * (s.next_obs[t, n, a] + lam * later)
    return advantage[:T]


@jax.jit
def finish_both_ways(s, mask, ended, gamma):
    buf, options = rollout.from_steps(s, mask=mask), {"lam": 0.8, "terminated": ended}
    value = jnp.where(mask, s.obs, jnp.nan)
    ways = s.next_obs, lambda s: s.next_obs
    return [rollout.finish(buf, value, way, gamma=gamma[None, None], **options) for way in ways]


@pytest.mark.usefixtures("both_sides")
@given(st.integers(0, 10**6), st.sampled_from([0.3, 0.9]))
def test_masks_ends_and_discounts_per_agent_match_a_python_loop(seed, density):
    s, rng = team_steps(seed), np.random.default_rng(seed + 2)
    mask, ended = rng.random((T, N, A)) < density, rng.random((T, N, A)) < 0.2
    gamma = rng.uniform(-1, 1, A).astype(np.float32)
    s.reward[~mask] = s.next_obs[ended] = np.nan
    expected = python_gae(s, mask, ended, gamma, 0.8)
    for buf in finish_both_ways(s, mask, ended, gamma):
        np.testing.assert_allclose(buf.advantage, expected, atol=1e-5)
        np.testing.assert_allclose(buf.target, expected + mask * s.obs, atol=1e-5)
        np.testing.assert_array_equal(buf.steps.action, mask.any(-1) * s.action)


@given(st.integers(0, 10**6), st.lists(st.booleans(), max_size=6))
def test_extend_and_add_fill_rows_in_order_and_count_the_rest(seed, singles):
    s = random_steps(seed, (3 * 6, N), (A,))
    mask = np.random.default_rng(seed).random((3 * 6, N, A)) < 0.3
    buf, t = rollout.init(at(s, 0, 0), num_steps=T, num_envs=N, num_agents=A), 0
    for single in singles:
        if single:
            mask[t] = mask[t, :, :1]
            buf, t = rollout.add(buf, at(s, t), mask=mask[t, :, 0]), t + 1
        else:
            buf, t = rollout.extend(buf, at(s, slice(t, t + 3)), mask=mask[t : t + 3]), t + 3
    mask[t:] = False
    np.testing.assert_array_equal(buf.mask, mask[:T])
    real = mask[:T].any(-1)
    assert_trees_close(buf.steps, jax.tree.map(lambda x: np.where(real.T, x[:T].T, 0).T, s))
    assert [int(np.sum(x)) for x in (buf.size, *buf.faults().values())] == [
        min(t, T),
        max(t - T, 0),
        0,
    ]


def with_own_targets(s, mask):
    target = {"id": s.action, "logits": s.obs, "key": jax.random.split(KEY, s.action.shape)}
    buf = rollout.with_targets(rollout.from_steps(s, mask=mask), target=target, value=s.reward)
    return rollout.with_targets(buf, value=(s.action > 5,))


def scanned(buf, **options):
    return rollout.scan(buf, KEY, lambda c, b: (c, b), None, num_minibatches=2, **options)[1]


@pytest.mark.parametrize("length", [None, 3])
def test_any_targets_ride_with_their_steps_pooled_or_not(length):
    s, mask = team_steps(0), np.random.default_rng(0).random((T, N, A)) < 0.3
    real = mask.any(-1)
    s.obs[~real] = np.nan

    @jax.jit
    def draw(s, mask):
        bufs = jax.vmap(with_own_targets, 1)(s, mask)
        pooled = scanned(bufs, sequence_length=length, pool_envs=True)
        return scanned(with_own_targets(s, mask), sequence_length=length), pooled

    batches, pooled = draw(s, mask)
    assert batches.advantage is None
    assert batches.target["key"].shape == ((2, 12) if length is None else (2, 3, 4))
    del batches.target["key"], pooled.target["key"]
    assert_trees_close(pooled, batches)
    batches = jax.device_get(batches)
    ids, drawn = batches.steps.action, batches.mask.any(-1)
    assert sorted(ids[drawn]) == sorted(s.action[real])
    np.testing.assert_array_equal(batches.mask[drawn], mask.reshape(-1, A)[ids[drawn]])
    assert_trees_close(batches.target, {"id": ids, "logits": batches.steps.obs})
    assert_trees_close(batches.value, (ids > 5,))
    assert np.isfinite(batches.target["logits"]).all()


def test_seeds_around_pooled_environments_stay_apart():
    def one_seed(s):
        bufs = jax.vmap(lambda s: rollout.with_targets(rollout.from_steps(s)), 1)(s)
        batches = rollout.minibatches(bufs, KEY, num_minibatches=2, pool_envs=True)
        one = rollout.sample(bufs, KEY, 1, num_minibatches=2, pool_envs=True)
        return batches.steps.action, one.steps.action

    ids, second = jax.device_get(jax.jit(jax.vmap(one_seed))(random_steps(0, (2, T, N))))
    np.testing.assert_array_equal(np.sort(ids.reshape(2, -1)).ravel(), np.arange(2 * T * N))
    np.testing.assert_array_equal(second, ids[:, 1])


def test_own_targets_and_a_mask_per_agent_are_checkpointed(tmp_path):
    s = team_steps(0)
    make = jax.jit(with_own_targets)
    checkpoint.save(tmp_path / "buf", buf := make(s, s.obs > 0))
    restored = checkpoint.restore(tmp_path / "buf", make(s, s.obs > 9))
    assert_trees_close(restored, buf)
    assert "num_envs=4, finished=True, num_agents=4" in repr(restored)
    jaxroll.check(restored)


def test_two_player_recipe_matches_each_player_s_own_return():
    s, rng = random_steps(0, (4 * T, N)), np.random.default_rng(0)
    player, next_player = rng.integers(2, size=(2, 4 * T, N), dtype=np.int32)
    next_player[:-1] = np.where((s.terminated | s.truncated)[:-1], next_player[:-1], player[1:])
    s, next_value = s.replace(reward=np.stack([s.reward, -s.reward], -1)), s.next_obs[..., 0]
    got = np.asarray(
        jax.jit(recipe("targets.md", "two_player_returns"))(s, player, next_player, next_value, 0.9)
    )
    for t, n in np.ndindex(player.shape):
        me, total = player[t, n], 0
        for k in range(t, 4 * T):
            total += 0.9 ** (k - t) * s.reward[k, n, me]
            if s.terminated[k, n] or s.truncated[k, n]:
                break
        if not s.terminated[k, n]:
            total += 0.9 ** (k + 1 - t) * next_value[k, n] * (1 if next_player[k, n] == me else -1)
        assert got[t, n] == pytest.approx(total, abs=1e-5)


def test_watkins_recipe_follows_only_greedy_actions():
    s, rng = random_steps(0, (4 * T, N), end_rate=0.1), np.random.default_rng(0)
    s = s.replace(action=rng.integers(2, size=(4 * T, N), dtype=np.int32))
    got = np.asarray(jax.jit(recipe("targets.md", "watkins_targets"))(s, s.obs, s.next_obs))
    for n in range(N):
        later = None  # the next step's return, if the trace goes on into that step
        for t in reversed(range(4 * T)):
            future = s.next_obs[t, n].max()
            if later is not None and not s.truncated[t, n]:
                future = 0.1 * future + 0.9 * later
            target = s.reward[t, n] + (0 if s.terminated[t, n] else 0.99 * future)
            assert got[t, n] == pytest.approx(target, abs=1e-5)
            later = target if s.action[t, n] == s.obs[t, n].argmax() else None


def test_rnd_recipe_runs_one_head_through_episode_ends():
    s, other = random_steps(0, (T, N)), random_steps(1, (T, N))
    bonus, obs_after = other.reward, other.obs[0]
    got = np.asarray(
        jax.jit(recipe("targets.md", "rnd_advantages"), static_argnames="critic")(
            s, bonus, lambda obs: obs, obs_after
        )
    )
    for n in range(N):
        extrinsic = intrinsic = 0
        for t in reversed(range(T)):
            future = s.next_obs[t, n, 0] + (0 if s.truncated[t, n] else 0.95 * extrinsic)
            extrinsic = s.reward[t, n] - s.obs[t, n, 0] + (not s.terminated[t, n]) * 0.999 * future
            seen_next = obs_after[n] if t == T - 1 else s.obs[t + 1, n]
            intrinsic = bonus[t, n] - s.obs[t, n, 1] + 0.99 * (seen_next[1] + 0.95 * intrinsic)
            assert got[t, n] == pytest.approx([extrinsic, intrinsic], abs=1e-5)


def test_per_agent_recipe_ends_an_agent_s_return_with_its_life():
    s = team_steps(0)
    alive = np.arange(T + 1)[:, None, None] < np.random.default_rng(0).integers(T + 2, size=(N, A))
    buf = jax.jit(recipe("targets.md", "finish_per_agent"))(
        s, alive[:-1], alive[1:], s.obs, s.next_obs
    )
    expected = python_gae(s, alive[:-1], ~alive[1:], [0.99] * A, 0.95)
    np.testing.assert_allclose(buf.advantage, expected, atol=1e-5)


def ready(s):
    return rollout.with_targets(rollout.from_steps(s))


def empty(s, num_steps=T, **options):
    return rollout.init(at(s, 0, 0), num_steps=num_steps, num_envs=N, **options)


def seeds(function, s):
    return jax.vmap(lambda: function(s), axis_size=2)()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: rollout.with_targets(ready(s), target={"a": s.obs[0]}), r"target\['a'\]: exp"),
        (lambda s: rollout.extend(ready(s), s), "rollout.reset"),
        (lambda s: rollout.extend(empty(s, 2), s), "never fit"),
        (lambda s: rollout.extend(empty(s), at(s, 0)), "expected 2 axes"),
        (lambda s: rollout.extend(empty(s), s, mask=s.obs > 0), "give rollout.init num_agents"),
        (lambda s: empty(s, num_agents=3), r"example\.reward: expected leading axes \(3,\)"),
        (lambda s: rollout.from_steps(s, mask=s.obs[..., :2] > 0), r"mask: expected shape"),
        (
            lambda s: rollout.finish(ready(s), s.obs, s.obs, gamma=1, lam=1, terminated=s.done[0]),
            "terminated: expected shape",
        ),
        (lambda s: rollout.finish(ready(s), s.obs, s.obs, gamma=s.obs[0, 0], lam=1), "gamma must"),
        (lambda s: scanned(jax.vmap(ready, 1)(s)), "and not of seeds"),
        (lambda s: scanned(seeds(ready, s)), r"under jax\.vmap\.(?! If)"),
        (lambda s: scanned(seeds(ready, s), pool_envs=True), "has an environment axis"),
        (lambda s: scanned(seeds(jax.vmap(ready, 1), s), pool_envs=True), r"got shape \(2, 4\)"),
        (lambda s: scanned(ready(at(s, 0)), pool_envs=True), "outside their jax.vmap"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(misuse, team_steps(0))
