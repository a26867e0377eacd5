"""Replay beside flashbax. All buffers are full, and every sampled field is consumed."""

import dataclasses
import functools
import warnings

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks._harness import Comparison, Side
from jaxroll import Transition, replay

BATCH = 256
REPEATS = 100
VECTOR = {"shape": (17,), "dtype": jnp.float32, "num_envs": 128, "capacity": 2**19}
IMAGE = {"shape": (32, 32, 3), "dtype": jnp.uint8, "num_envs": 16, "capacity": 100_000}


def random_steps(axes, shape, dtype):
    rng = np.random.default_rng(0)
    obs, next_obs = (jnp.asarray(rng.integers(0, 255, axes + shape), dtype) for _ in range(2))
    flags = (jnp.asarray(rng.random(axes) < 0.01) for _ in range(2))
    action = jnp.asarray(rng.integers(0, 4, axes), jnp.int32)
    return Transition(obs, action, jnp.asarray(rng.random(axes), jnp.float32), *flags, next_obs)


def stamped(steps):
    """Gives `[T, N]` steps the ids that collected ones have. Peers get steps without them."""
    time, env = np.indices(steps.terminated.shape, np.uint32)
    return steps.replace(step_id=jnp.asarray(2**31 + 2**16 * env + time))


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


def quietly(make, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make(*args, **options)


def single_steps(make, num_envs, capacity):
    """A trajectory buffer that takes and gives one step at a time. A flat one gathers pairs."""
    buffer = quietly(make, num_envs, BATCH, 1, 1, 1, max_length_time_axis=capacity // num_envs)
    return buffer.replace(
        add=lambda state, step: buffer.add(state, jax.tree.map(lambda x: x[:, None], step))
    )


def only_step(batch):
    return jax.tree.map(lambda x: x[:, 0], batch.experience)


def fill(add, state, step, count):
    def run(state):
        return jax.lax.fori_loop(0, count, lambda _, state: add(state, step), state)

    return jax.jit(run, donate_argnums=0)(jax.tree.map(jnp.array, state))


def bytes_per_step(state, capacity):
    return f"{sum(x.nbytes for x in jax.tree.leaves(state)) / capacity:,.0f}"


def ours(steps, num_envs, capacity, **options):
    buf = replay.init(first(first(steps)), capacity=capacity, num_envs=num_envs, **options)
    return fill(replay.add, buf, first(steps), capacity // num_envs)


def theirs(buffer, steps, num_envs, capacity):
    return fill(buffer.add, buffer.init(first(first(steps))), first(steps), capacity // num_envs)


def scanned(body, state, steps):
    """Runs `body(state, step, key) -> (state, batch)` over `steps`. Each batch is written out."""

    def run(carry):
        state, steps, key, batch = carry
        keys = jax.random.split(key, REPEATS + 1)

        def once(carry, x):
            return body(carry[0], *x), None

        (state, batch), _ = jax.lax.scan(once, (state, batch), (steps, keys[1:]))
        return state, steps, keys[0], batch

    key = jax.random.key(0)
    batch = jax.eval_shape(body, state, first(steps), key)[1]
    return Side(run, (state, steps, key, jax.tree.map(jnp.zeros_like, batch)))


def our_uniform(steps, sample, num_envs, capacity):
    def body(buf, step, key):
        buf = replay.add(buf, step)
        return buf, replay.sample(buf, key, BATCH).data if sample else None

    return scanned(body, ours(steps, num_envs, capacity), stamped(steps))


def uniform(*, sample, shape, dtype, num_envs, capacity, successor=True):
    """With `successor` the peer stores whole Transitions, and so is right at episode ends.

    Without, it takes `next_obs` from the following step, which after a truncation is the wrong one.
    """
    steps = random_steps((REPEATS, num_envs), shape, dtype)
    stored = steps if successor else dataclasses.replace(steps, next_obs=None)
    buffer = quietly(flashbax.make_flat_buffer, capacity, BATCH, BATCH, add_batch_size=num_envs)

    def body(state, step, key):
        state = buffer.add(state, step)
        if not sample:
            return state, None
        pair = buffer.sample(state, key).experience
        return state, pair.first if successor else pair.first.replace(next_obs=pair.second.obs)

    def single_body(state, step, key):
        state = single.add(state, step)
        return state, only_step(single.sample(state, key))

    a = our_uniform(steps, sample, num_envs, capacity)
    b = [scanned(body, theirs(buffer, stored, num_envs, capacity), stored)]
    if sample and successor:  # the flat buffer reads pairs of steps, and here one is enough
        single = single_steps(flashbax.make_trajectory_buffer, num_envs, capacity)
        b.append(scanned(single_body, b[0].state[0], steps))
    sizes = (bytes_per_step(side.state[0], capacity) for side in (a, b[0]))
    row_bytes = sum(x.nbytes for x in jax.tree.leaves(first(first(steps))))
    return Comparison(
        a,
        b,
        peer="flashbax, same data" if successor else "flashbax flat buffer, no next_obs stored",
        per_call=REPEATS,
        bytes_moved=row_bytes * (num_envs + BATCH * sample),
        note="{} bytes a step (peer {})".format(*sizes),
    )


def our_prioritized(steps, num_envs, capacity, add=False):
    def body(buf, step, key):
        buf = replay.add(buf, step) if add else buf
        batch = replay.sample(buf, key, BATCH, beta=0.4)
        buf = replay.update_priorities(buf, batch.index, batch.data.reward + batch.weight)
        return buf, (batch.data, batch.weight)

    return scanned(body, ours(steps, num_envs, capacity, priority_exponent=0.6), stamped(steps))


def their_weights(probabilities):
    # Now and then flashbax draws a step of probability 0. A NaN priority from that would make it
    # draw one cached step for ever, and look fast.
    weight = jnp.where(probabilities > 0, probabilities**-0.4, 0)
    return weight / weight.max()


def prioritized(num_envs=128, capacity=2**20):
    steps = random_steps((REPEATS, num_envs), (17,), jnp.float32)

    def side(device):
        # The option only picks one of two tree updates, but is refused if no such device exists.
        make = flashbax.make_prioritised_trajectory_buffer
        buffer = with_tree_update(single_steps(make, num_envs, capacity), device)

        def body(state, _, key):
            batch = buffer.sample(state, key)
            data, weight = only_step(batch), their_weights(batch.probabilities)
            return buffer.set_priorities(state, batch.indices, data.reward + weight), (data, weight)

        return scanned(body, theirs(buffer, steps, num_envs, capacity), steps)

    a, peers = our_prioritized(steps, num_envs, capacity), [side("cpu"), side("gpu")]
    sizes = (bytes_per_step(side.state[0], capacity) for side in (a, peers[0]))
    note = "{} bytes a step (peer {})".format(*sizes)
    peer = "flashbax, its faster tree update"
    return Comparison(a, peers, peer=peer, per_call=REPEATS, note=note)


def with_tree_update(buffer, device):
    """Selects flashbax's sequential ("cpu") or batched ("gpu") tree update, on any device."""
    update = functools.partial(buffer.set_priorities, device=device)
    return buffer.replace(set_priorities=update)


def growth(make):
    steps = random_steps((REPEATS, 128), (17,), jnp.float32)
    large, small = (make(steps, num_envs=128, capacity=size) for size in (10 * 2**19, 2**19))
    return Comparison(large, small, peer="itself, at 512k steps", per_call=REPEATS)


def compact(shape, **options):
    """Episodes of 100 steps, from one long strip of frames."""
    num_envs, capacity, stack = 16, 32_000, options.get("frame_stack", 1)
    frames = random_steps((REPEATS + stack, num_envs), shape, jnp.uint8).obs
    obs = jnp.concatenate([frames[i : i + REPEATS + 1] for i in range(stack)], axis=-1)
    steps = stamped(random_steps((REPEATS, num_envs), (), jnp.uint8))
    steps = steps.replace(obs=obs[:-1], next_obs=obs[1:])

    def body(buf, step, key):
        buf = replay.add(buf, step)
        return buf, replay.sample(buf, key, BATCH).data

    def side(**options):
        buf = replay.init(first(first(steps)), capacity=capacity, num_envs=num_envs, **options)
        return scanned(
            body, fill(replay.extend, buf, steps, capacity // num_envs // REPEATS), steps
        )

    a, b = side(**options), side()
    sizes = (bytes_per_step(side.state[0], capacity) for side in (a, b))
    note = "{} bytes a step (plain {})".format(*sizes)
    return Comparison(a, b, peer="jaxroll's plain buffer", per_call=REPEATS, note=note, rounds=7)


def python_loop(num_envs=8, capacity=2**17):
    """One NumPy step in and one batch out per iteration, each through its own donating jit."""
    steps = random_steps((1, num_envs), (17,), jnp.float32)
    key = jax.random.key(0)
    buffer = single_steps(flashbax.make_trajectory_buffer, num_envs, capacity)

    def side(add, sample, state, steps=steps):
        step = jax.tree.map(np.asarray, first(steps))
        add, sample = jax.jit(add, donate_argnums=0), jax.jit(sample)

        def once(carry):
            state = add(carry[0], step)
            return state, jax.block_until_ready(sample(state, key))

        return Side(once, (state, None), compiled=False)

    return Comparison(
        side(
            replay.add,
            lambda buf, key: replay.sample(buf, key, BATCH).data,
            ours(steps, num_envs, capacity),
            stamped(steps),
        ),
        side(
            buffer.add,
            lambda state, key: only_step(buffer.sample(state, key)),
            theirs(buffer, steps, num_envs, capacity),
        ),
        peer="flashbax, same data",
    )


def dqn(num_envs=16, capacity=2**17, n=3, gamma=0.99):
    """Act, add, sample, learn and update priorities. Only the buffer differs between the sides."""
    env, env_params = gymnax.make("CartPole-v1")
    network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
    optimizer, key = optax.adam(1e-3), jax.random.key(0)
    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), env_params)
    params = network.init(key, obs)
    steps = random_steps((1, num_envs), (4,), jnp.float32)
    steps = steps.replace(
        obs=steps.obs / 255, next_obs=steps.next_obs / 255, action=steps.action % 2
    )

    def side(buf, add, sample, update):
        def body(state, _, key):
            buf, params, target, opt_state, obs, env_state = state
            act_key, env_key, sample_key = jax.random.split(key, 3)
            action = jax.random.categorical(act_key, network.apply(params, obs))
            new_obs, env_state, reward, terminated, truncated, info = jax.vmap(
                env.step, (0, 0, 0, None)
            )(jax.random.split(env_key, num_envs), env_state, action, env_params)
            final = info["final_observation"]
            buf = add(buf, Transition(obs, action, reward, terminated, truncated, final))
            data, discount, weight, index = sample(buf, sample_key)
            best = network.apply(params, data.next_obs).argmax(-1)
            value = network.apply(target, data.next_obs)[jnp.arange(BATCH), best]

            def loss(params):
                q = network.apply(params, data.obs)[jnp.arange(BATCH), data.action]
                error = data.reward + discount * value - q
                return jnp.mean(weight * optax.huber_loss(error)), error

            grads, error = jax.grad(loss, has_aux=True)(params)
            change, opt_state = optimizer.update(grads, opt_state)
            params = optax.apply_updates(params, change)
            target = optax.incremental_update(params, target, 0.01)
            buf = update(buf, index, jnp.abs(error) + 1e-6)
            return (buf, params, target, opt_state, new_obs, env_state), None

        state = (buf, params, params, optimizer.init(params), obs, env_state)
        return scanned(body, state, jnp.zeros(REPEATS))

    def our_sample(buf, key):
        batch = replay.sample_n_step(buf, key, BATCH, n=n, gamma=gamma, beta=0.4)
        return batch.data, batch.discount, batch.weight, batch.index

    def their_side(device):
        options = {"max_length_time_axis": capacity // num_envs}
        make = flashbax.make_prioritised_trajectory_buffer
        buffer = with_tree_update(quietly(make, num_envs, BATCH, n, 1, n, **options), device)

        def add(state, step):
            return buffer.add(state, jax.tree.map(lambda x: x[:, None], step), device=device)

        def sample(state, key):
            batch = buffer.sample(state, key)
            window = batch.experience
            last = jnp.where(window.done, jnp.arange(n), n - 1).min(1)
            inside = jnp.arange(n) <= last[:, None]
            reward = jnp.where(inside, window.reward * gamma ** jnp.arange(n), 0).sum(1)
            end = jnp.arange(BATCH), last
            discount = jnp.where(window.terminated[end], 0, gamma ** (last + 1))
            data = jax.tree.map(lambda x: x[:, 0], window)
            data = data.replace(reward=reward, next_obs=window.next_obs[end])
            return data, discount, their_weights(batch.probabilities), batch.indices

        whole = jax.tree.map(lambda x: jnp.repeat(x[0, :, None], capacity // num_envs, 1), steps)
        state = jax.jit(buffer.add)(buffer.init(first(first(steps))), whole)
        return side(state, add, sample, buffer.set_priorities)

    buf = ours(steps, num_envs, capacity, priority_exponent=0.6)
    return Comparison(
        side(buf, replay.add, our_sample, replay.update_priorities),
        [their_side("cpu"), their_side("gpu")],
        peer="the same DQN on flashbax",
        per_call=REPEATS,
        note=f"CartPole, {num_envs} envs, batch {BATCH}, 2 x 64 units",
    )


def rows():
    row = functools.partial
    vector, image = "128 envs, 17 floats, 512k steps", "32x32x3 uint8, 100k steps"
    yield f"replay add: {vector}", row(uniform, sample=False, **VECTOR)
    yield f"replay add + sample 256: {vector}", row(uniform, sample=True, **VECTOR)
    yield f"replay add + sample 256: {image}", row(uniform, sample=True, **IMAGE)
    for name, sizes in ((vector, VECTOR), (image, IMAGE)):
        yield (
            f"replay add + sample 256, against half the data: {name}",
            row(uniform, sample=True, successor=False, **sizes),
        )
    yield "replay prioritized sample + update 256 of 2**20", prioritized
    yield "replay whole DQN step, n-step and prioritized", dqn
    yield "replay 10x the capacity: add + sample", row(growth, row(our_uniform, sample=True))
    yield (
        "replay 10x the capacity: add + sample + update",
        row(growth, row(our_prioritized, add=True)),
    )
    yield "replay compact, 32x32x3 uint8: add + sample", row(compact, (32, 32, 3), compact=True)
    yield (
        "replay frame stack, 84x84x4 uint8: add + sample",
        row(compact, (84, 84, 1), frame_stack=4),
    )
    yield "replay from a Python loop: add 8 + sample 256", python_loop
