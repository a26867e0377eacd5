"""The queue against a Python list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxroll
from jaxroll import fifo, sharding
from tests.replay.test_compiled import COLLECTIVE

SLOTS = 5
MOVES = st.lists(st.tuples(st.booleans(), st.sampled_from([1, 3]), st.integers(0, 5)), max_size=40)


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.usefixtures("three_sides")
@given(moves=MOVES)
def test_each_step_comes_out_once_and_in_order(num_envs, moves):
    axes, width = ((), 1) if num_envs is None else ((num_envs,), num_envs)
    q = fifo.init({"n": 0, "odd": False}, capacity=SLOTS * width, num_envs=num_envs)
    waiting, pushed, refused = [], 0, [0, 0]
    for is_push, length, wanted in moves:
        if is_push:
            n = np.arange(pushed, pushed + length * width).reshape(length, *axes)
            q = fifo.push(q, {"n": n, "odd": n % 2 == 1}, mask=wanted > 0)
            done = wanted and len(waiting) + length <= SLOTS
            if done:
                waiting, pushed = waiting + list(n), pushed + n.size
        else:
            q, taken = fifo.pop(q, length=length, mask=wanted > 0)
            done = wanted and length <= len(waiting)
            n = np.array(waiting[:length]) if done else np.zeros((length, *axes), int)
            waiting = waiting[length:] if done else waiting
            assert taken.valid.tolist() == np.full(n.shape, bool(done)).tolist()
            assert taken.data["n"].tolist() == n.tolist()
            assert taken.data["odd"].tolist() == (n % 2 == 1).tolist()
            assert not done or taken.index.tolist() == n.tolist()
        refused[not is_push] += bool(wanted and not done) * length * width
        assert int(q.size) == len(waiting) * width
    assert [int(np.sum(x)) for x in q.faults().values()] == refused


def test_refusals_are_reported():
    q = fifo.push(fifo.push(fifo.init(0, capacity=3), np.arange(2)), np.arange(2))
    with pytest.raises(jaxroll.FaultError, match=r"^Fifo: 2 steps .* pushes .*\nFifo: 3 .* pops"):
        jaxroll.check(fifo.pop(q, length=3)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: fifo.push(q, np.zeros((3, 2), np.uint8)), "push has 3 time steps.* only 2"),
        (lambda q: fifo.pop(q, length=3), "pop has 3 time steps.* only 2"),
        (lambda q: fifo.pop(q, length=0), "length must be at least 1"),
        (lambda q: fifo.push(q, np.zeros(2, np.uint8)), r"steps: expected shape \(2, 2\)"),
        (lambda q: fifo.push(q, np.full((1, 2), 300)), "300 does not fit in uint8"),
        (lambda q: fifo.pop(q, length=1, mask=np.ones(2, bool)), "mask: expected shape"),
        (lambda q: fifo.pop(0, length=1), "fifo.init makes one"),
        (
            lambda q: fifo.pop(jax.tree.map(lambda x: x[None], q), length=1),
            "batch of Fifo",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fifo.init(np.uint8(0), capacity=4, num_envs=2))


def test_shards_keep_to_themselves():
    mesh = Mesh(jax.devices()[:4], ("env",))
    q = sharding.create(lambda: fifo.init(0, capacity=32, num_envs=8), mesh=mesh)
    steps, specs = np.arange(24, dtype=np.int32).reshape(3, 8), sharding.specs(q)

    def move(q, steps):
        q, taken = fifo.pop(fifo.push(q, steps), length=2)
        return q, jnp.where(taken.valid, taken.data, -1)

    rows = P(None, "env")
    manual = jax.shard_map(move, mesh=mesh, in_specs=(specs, rows), out_specs=(specs, rows))
    for function in (manual, move):
        compiled = jax.jit(function).lower(q, steps).compile()
        assert compiled(q, steps)[1].tolist() == steps[:2].tolist()
        assert function is move or not COLLECTIVE.search(compiled.as_text())
