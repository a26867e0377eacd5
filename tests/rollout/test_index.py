"""`Batch.index` says where in the rollout each step of a minibatch is."""

import jax
import numpy as np
import pytest
from flax import struct

from jaxroll import checkpoint, rollout
from tests.support import at, random_steps

KEY = jax.random.key(0)


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("shape", [(6, 4), (6,)])
def test_it_gathers_the_batch_from_the_steps_masked_or_not(shape, length, both_sides):
    steps = random_steps(0, shape)  # whose actions number them
    mask = steps.action % 5 > 0
    options = {"num_minibatches": 2, "sequence_length": length}

    @jax.jit
    def draw(steps):
        buf = rollout.with_targets(rollout.from_steps(steps, mask=mask))
        scanned = rollout.scan(buf, KEY, lambda _, batch: (None, batch), None, **options)[1]
        stacked = rollout.minibatches(buf, KEY, **options)
        return scanned, stacked, rollout.sample(buf, KEY, 1, **options)

    scanned, stacked, second = jax.device_get(draw(steps))
    for batch in (scanned, stacked, second):
        np.testing.assert_array_equal(batch.mask, mask[batch.index])
        np.testing.assert_array_equal(batch.steps.action, (steps.action * mask)[batch.index])
    assert sorted(steps.action[scanned.index].ravel()) == list(range(steps.action.size))
    np.testing.assert_array_equal(second.index, at(scanned.index, 1))


def test_a_batch_that_was_stored_without_it_opens(tmp_path):
    buf = rollout.with_targets(rollout.from_steps(random_steps(0, (6, 4))))
    batch = rollout.sample(buf, KEY, 0, num_minibatches=2)
    fields = {name: x for name, x in vars(batch).items() if name != "index"}
    older = struct.dataclass(type("Batch", (), {"__annotations__": dict.fromkeys(fields, object)}))
    checkpoint.save(tmp_path / "batch", older(**fields))
    restored = checkpoint.restore(tmp_path / "batch", batch)
    np.testing.assert_array_equal(restored.steps.obs, batch.steps.obs)
