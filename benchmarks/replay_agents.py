"""Goals, sequences, write-back, the queue and loading. Buffers are full, and outputs consumed."""

import functools

import flashbax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks._harness import Comparison, Side
from benchmarks.replay import (
    BATCH,
    REPEATS,
    bytes_per_step,
    first,
    ours,
    quietly,
    random_steps,
    scanned,
    stamped,
    their_weights,
    with_tree_update,
)
from jaxroll import fifo, replay

NUM_ENVS, CAPACITY, OBS = 64, 2**19, ((17,), jnp.float32)
SLOTS = CAPACITY // NUM_ENVS


def env_first(tree):
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def long_episodes(length):
    """A buffer's worth of steps, in episodes of this length that end at different times."""
    steps = random_steps((SLOTS + 1, NUM_ENVS), *OBS)
    time, env = np.indices((SLOTS, NUM_ENVS))
    ends = jnp.asarray((time + 37 * env) % length == 0)
    head = jax.tree.map(lambda x: x[:-1], steps)
    return head.replace(next_obs=steps.obs[1:], terminated=ends & False, truncated=ends)


def goals(length=1000):
    """Both sides draw a step of each given step's episode, and read its `next_obs`."""
    steps = long_episodes(length)
    index = jnp.asarray(np.random.default_rng(0).integers(CAPACITY, size=(REPEATS, BATCH)), "int32")
    buf = replay.init(
        first(first(steps)), capacity=CAPACITY, num_envs=NUM_ENVS, track_episodes=True
    )

    def tracked(buf, index, key):
        goal = replay.sample_goals(buf, key, index, strategy="episode", fields="next_obs")
        return buf, goal.data.next_obs

    def scanning(state, index, key):
        (done, next_obs), (time, env) = state, jnp.divmod(index, NUM_ENVS)
        near = time[:, None] + jnp.arange(-length, length)
        ends = done[env[:, None], near % SLOTS] | (near < 0) | (near >= SLOTS - 1)
        before, after = ends[:, length - 1 :: -1].argmax(1), ends[:, length:].argmax(1)
        goal = jax.random.randint(key, index.shape, time - before, time + after + 1)
        return state, next_obs[goal, env]

    return Comparison(
        scanned(tracked, replay.extend(buf, steps), index),
        scanned(scanning, (steps.done.T, steps.next_obs), index),
        peer="a scan of 2 x 1,000 flags for each",
        per_call=REPEATS,
    )


def tracking():
    steps = random_steps((REPEATS, NUM_ENVS), *OBS)

    def body(buf, step, key):
        buf = replay.add(buf, step)
        return buf, replay.sample(buf, key, BATCH).data

    a, b = (ours(steps, NUM_ENVS, CAPACITY, track_episodes=x) for x in (True, False))
    note = f"{bytes_per_step(a, CAPACITY)} bytes a step (plain {bytes_per_step(b, CAPACITY)})"
    sides = (scanned(body, buf, stamped(steps)) for buf in (a, b))
    return Comparison(*sides, peer="jaxroll's plain buffer", per_call=REPEATS, note=note)


def sequences(batch_size, length, period, prioritized, obs=OBS, num_envs=NUM_ENVS, slots=SLOTS):
    steps = random_steps((REPEATS, num_envs), *obs)
    options = {"sequence_length": length, "period": period}

    def body(buf, step, key):
        buf = replay.add(buf, step)
        batch = replay.sample_sequences(buf, key, batch_size, length=length, beta=0.4)
        if prioritized:
            buf = replay.update_priorities(buf, batch.index, batch.data.reward[0] + batch.weight)
        return buf, batch.data

    def their_side(device):
        make = flashbax.make_trajectory_buffer
        make = flashbax.make_prioritised_trajectory_buffer if prioritized else make
        sizes = num_envs, batch_size, length, period, length
        buffer = quietly(make, *sizes, max_length_time_axis=slots - slots % period)
        add = functools.partial(buffer.add, device=device) if prioritized else buffer.add

        def body(state, step, key):
            state = add(state, jax.tree.map(lambda x: x[:, None], step))
            batch = buffer.sample(state, key)
            if prioritized:
                priority = batch.experience.reward[:, 0] + their_weights(batch.probabilities)
                update = with_tree_update(buffer, device).set_priorities
                state = update(state, batch.indices, priority)
            return state, batch.experience

        half = env_first(random_steps((slots // 2, num_envs), *obs))
        state = buffer.init(first(first(steps)))
        for _ in range(2):
            state = jax.jit(buffer.add)(state, half)
        return scanned(body, state, steps)

    buf = ours(
        steps, num_envs, slots * num_envs, priority_exponent=0.6 if prioritized else None, **options
    )
    peers = [their_side(device) for device in ("cpu", "gpu")[: 1 + prioritized]]
    return Comparison(scanned(body, buf, stamped(steps)), peers, peer="flashbax", per_call=REPEATS)


def queue(length, shape, dtype, num_envs):
    """Each side gets the steps, and gives them, in the order of axes that it uses."""
    steps, slots = random_steps((length, num_envs), shape, dtype), 64 * length
    example = first(first(steps))
    peer = flashbax.make_trajectory_queue(slots, num_envs, length, length)

    def our_body(state, _, key):
        q, taken = fifo.pop(fifo.push(*state), length=length)
        return (q, state[1]), taken.data

    def their_body(state, _, key):
        q, taken = peer.sample(peer.add(*state))
        return (q, state[1]), taken.experience

    own = stamped(steps)
    q = fifo.push(fifo.init(first(first(own)), capacity=slots * num_envs, num_envs=num_envs), own)
    theirs = peer.add(peer.init(example), env_first(steps))
    return Comparison(
        scanned(our_body, (q, own), jnp.zeros(REPEATS)),
        scanned(their_body, (theirs, env_first(steps)), jnp.zeros(REPEATS)),
        peer="flashbax, with no check of fullness",
        per_call=REPEATS,
    )


def loading(total, shape, dtype, num_envs):
    """From flat NumPy arrays to a full buffer, after compilation."""
    steps = jax.tree.map(np.array, random_steps((total,), shape, dtype))
    width = num_envs or 1
    options = {"max_length_time_axis": total // width}
    peer = quietly(flashbax.make_trajectory_buffer, width, BATCH, 1, 1, 1, **options)
    rows = jax.tree.map(lambda x: x.reshape(width, -1, *x.shape[1:]), steps)
    init, add = jax.jit(peer.init), jax.jit(peer.add, donate_argnums=0)

    def side(load):
        return Side(lambda _: jax.block_until_ready(load()) and None, None, compiled=False)

    return Comparison(
        side(lambda: replay.from_steps(steps, num_envs=num_envs)),
        side(lambda: add(init(first(steps)), rows)),
        peer="flashbax, in one add",
        rounds=7,
    )


def rows():
    row, image = functools.partial, ((64, 64, 3), jnp.uint8)
    yield "replay sample_goals 256, episodes of 1,000", goals
    yield "replay track_episodes: add 64 + sample 256", tracking
    yield "replay add + 16 sequences of 64, 17 floats", row(sequences, 16, 64, 1, False)
    yield (
        "replay add + 16 sequences of 64, 64x64x3 uint8",
        row(sequences, 16, 64, 1, False, image, num_envs=8, slots=2048),
    )
    yield (
        "replay add + 64 sequences of 120 + update, period 40, 17 floats",
        row(sequences, 64, 120, 40, True),
    )
    yield "fifo push + pop 16 x 128 envs, 17 floats", row(queue, 16, *OBS, 128)
    yield "fifo push + pop 16 x 16 envs, 64x64x3 uint8", row(queue, 16, *image, 16)
    yield "replay.from_steps, 2^20 steps of 17 floats", row(loading, 2**20, *OBS, None)
    yield "replay.from_steps, the same over 64 envs", row(loading, 2**20, *OBS, 64)
    yield "replay.from_steps, 16k steps of 64x64x3 uint8", row(loading, 2**14, *image, None)
