import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxroll
from jaxroll import rollout
from tests.support import assert_trees_close, at, random_steps

T, N, KEY = 6, 4, jax.random.key(0)


def chained_steps(seed):
    """Steps in which `next_obs` is the next `obs` unless the episode ended."""
    s = random_steps(seed, (T, N))
    s.next_obs[:-1] = np.where(np.asarray(s.done)[:-1, :, None], s.next_obs[:-1], s.obs[1:])
    return s


@jax.jit
def finish_both_ways(buf):
    value = jnp.where(buf.mask, buf.steps.obs[..., 0], jnp.nan)
    ways = buf.steps.next_obs[..., 0], lambda s: s.next_obs[..., 0]
    return [rollout.finish(buf, value, way, gamma=0.9, lam=0.8) for way in ways]


@jax.jit
def finished(steps):
    value, next_value = (obs[..., 0] for obs in (steps.obs, steps.next_obs))
    return rollout.finish(rollout.from_steps(steps), value, next_value, gamma=0.9, lam=0.8)


@pytest.mark.usefixtures("both_sides")
@given(st.integers(0, 10**6), st.integers(0, T), st.sampled_from([0.6, 1.0]))
def test_partly_filled_and_masked_rollouts_match_a_python_loop(seed, filled, density):
    s = chained_steps(seed)
    mask = np.random.default_rng(seed + 1).random((T, N)) < density
    mask[filled:] = False
    s.reward[~mask] = np.nan
    buf = rollout.init(at(s, 0, 0), num_steps=T, num_envs=N)
    for t in range(filled):
        buf = rollout.add(buf, at(s, t), mask=mask[t])
    expected = np.zeros((T + 1, N))
    for t, n in reversed(np.argwhere(mask)):
        following = 0 if s.terminated[t, n] else s.next_obs[t, n, 0]
        later = 0 if s.terminated[t, n] or s.truncated[t, n] else expected[t + 1, n]
        expected[t, n] = s.reward[t, n] + 0.9 * (following + 0.8 * later) - s.obs[t, n, 0]
    for done in finish_both_ways(buf):
        np.testing.assert_allclose(done.advantage, expected[:T], atol=1e-5)
        np.testing.assert_allclose(done.target, expected[:T] + mask * s.obs[..., 0], atol=1e-5)
    assert (int(buf.size), buf.capacity) == (filled, T)
    assert_trees_close(buf.steps, rollout.from_steps(s, mask=mask).steps)
    batches = jax.device_get(rollout.minibatches(done, KEY, num_minibatches=2))
    assert sorted(batches.steps.action[batches.mask]) == sorted(s.action[mask])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(batches))


def test_the_critic_sees_only_last_and_truncated_steps():
    s, seen = chained_steps(3), set()

    def critic(batch):
        jax.debug.callback(lambda ids: seen.update(ids.tolist()), batch.action)
        return batch.next_obs[:, 0]

    rollout.finish(rollout.from_steps(s), s.reward, critic, gamma=0.9, lam=0.8)
    jax.effects_barrier()
    needed = s.truncated & ~s.terminated
    assert set(s.action[needed]) <= seen <= set(s.action[needed]) | set(s.action[-1])


def test_a_critic_s_closure_is_read_at_every_call_and_gets_no_gradient():
    s, weight = chained_steps(0), [0.0]

    def critic(batch):
        return weight[0] * batch.next_obs[:, 0]

    def total(w):
        weight[0] = w
        return rollout.finish(rollout.from_steps(s), s.reward, critic, gamma=1, lam=1).target.sum()

    assert total(1.0) != total(2.0)
    assert jax.grad(total)(1.0) == 0


def test_no_environment_axis_under_vmap_equals_the_batch():
    s = chained_steps(4)
    each = jax.jit(jax.vmap(lambda s: finish_both_ways(rollout.from_steps(s))[1], 1))(s)
    np.testing.assert_allclose(each.advantage.T, finished(s).advantage, atol=1e-6)
    assert each.capacity == T


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("shape", [(T, N), (21, 13)])
def test_each_epoch_holds_each_step_once_with_no_sort(shape):
    buf = finished(random_steps(0, shape))
    draw = jax.jit(lambda buf: rollout.minibatches(buf, KEY, num_minibatches=3, num_epochs=2))
    batches = jax.device_get(draw(buf))
    ids = batches.steps.action
    for epoch in ids.reshape(2, -1):
        assert sorted(epoch) == list(range(np.prod(shape)))
    assert (ids[:3] != ids[3:]).any()
    np.testing.assert_array_equal(batches.advantage, np.ravel(buf.advantage)[ids])
    one = rollout.sample(buf, jax.random.split(KEY)[1], 1, num_minibatches=3)
    assert_trees_close(one, at(batches, 4))
    assert "stablehlo.sort" not in draw.lower(buf).as_text()


@pytest.mark.usefixtures("both_sides")
def test_sequences_are_consecutive_steps_of_one_environment():
    buf = finished(chained_steps(0))
    batches = jax.device_get(rollout.minibatches(buf, KEY, num_minibatches=2, sequence_length=3))
    ids = batches.steps.action
    assert ids.shape == (2, 3, 4)
    assert (np.diff(ids, axis=1) == N).all()
    assert sorted(ids.ravel()) == list(range(T * N))
    one = rollout.sample(buf, KEY, 1, num_minibatches=2, sequence_length=3)
    assert_trees_close(one, at(batches, 1))


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("options", [{}, {"num_epochs": 3}, {"sequence_length": 3}], ids=str)
def test_scan_is_a_scan_over_the_minibatches_with_its_gradient(options):
    s = chained_steps(0)
    extras = {"wide": s.obs.repeat(20, -1), "key": jax.random.split(KEY, (T, N))}

    def total(scan, scale):
        def fn(carry, b):
            return 0.5 * carry + scale * b.steps.extras["wide"].sum() + (b.steps.obs**2).sum(), b

        return scan(finished(s.replace(obs=scale * s.obs, extras=extras)), fn)

    def ours(buf, fn):
        return rollout.scan(buf, KEY, fn, 0.0, num_minibatches=2, **options)

    def plain(buf, fn):
        return jax.lax.scan(fn, 0.0, rollout.minibatches(buf, KEY, num_minibatches=2, **options))

    both = jax.jit(jax.value_and_grad(total, 1, has_aux=True), static_argnums=0)
    assert_trees_close(both(ours, 2.0), both(plain, 2.0), 1e-5)


@pytest.mark.usefixtures("both_sides", "default_code_generator")
def test_scan_holds_one_minibatch_of_a_large_field():
    s = random_steps(0, (32, 16))
    buf = finished(s.replace(extras=np.zeros((32, 16, 512), np.float32)))

    def learn(buf, weights):
        def fn(w, batch):
            return w - batch.steps.extras.T @ (batch.steps.extras @ w), None

        return rollout.scan(buf, KEY, fn, weights, num_minibatches=8, num_epochs=4)

    memory = jax.jit(learn).lower(buf, np.ones(512, np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.3 * buf.steps.extras.nbytes


@pytest.mark.parametrize(
    ("fn", "message"), [(0.0, "fn must be a function"), (lambda carry, b: carry, "return a pair")]
)
def test_scan_names_a_bad_function(fn, message):
    with pytest.raises(TypeError, match=message):
        rollout.scan(finished(chained_steps(0)), KEY, fn, 0.0, num_minibatches=2)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_is_masked(index):
    assert not rollout.sample(finished(chained_steps(0)), KEY, index, num_minibatches=2).mask.any()


def test_one_add_too_many_is_dropped_and_reported_even_after_reset():
    s = chained_steps(0)
    buf = rollout.add(rollout.from_steps(s), at(s, 0))
    assert_trees_close(buf.steps, s)
    empty = rollout.reset(finish_both_ways(buf)[0])
    assert not empty.mask.any()
    assert int(rollout.add(empty, at(s, 0)).size) == 1
    with pytest.raises(jaxroll.FaultError, match=r"Rollout at \['a'\]: 1 adds came when it was"):
        jaxroll.check({"a": empty})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: rollout.minibatches(rollout.from_steps(s), KEY, num_minibatches=2), "finish"),
        (lambda s: rollout.minibatches(finished(s), KEY, num_minibatches=5), "does not divide"),
        (lambda s: rollout.sample(finished(s), KEY, 0, num_minibatches=1, sequence_length=4), "4"),
        (lambda s: rollout.scan(rollout.from_steps(s), KEY, max, 0, num_minibatches=2), "finish"),
        (lambda s: rollout.add(finished(s), at(s, 0)), "rollout.reset"),
        (lambda s: rollout.add(rollout.from_steps(s), s), r"step\.obs: expected shape \(4, 2\)"),
        (lambda s: rollout.from_steps(s.replace(obs=s.obs[0])), r"steps\.obs: expected leading"),
        (lambda s: rollout.init(at(s, 0), num_steps=2), "one step of one environment"),
        (
            lambda s: rollout.finish(finished(s), s.reward, s.reward[-1], gamma=1, lam=1),
            "bootstrap",
        ),
        (lambda s: rollout.finish(finished(s), s.reward, lambda b: b.obs, gamma=1, lam=1), "boots"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(chained_steps(0))
