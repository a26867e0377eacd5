"""Write-back of every kind of leaf. `test_model.py` checks it among the other operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, replay
from tests.support import assert_trees_close, at


def make(seed, axes):
    rng = np.random.default_rng(seed)

    def numbers(dtype, *shape):
        return rng.integers(200, size=axes + shape).astype(dtype)

    extras = {
        "carry": (numbers(np.float32, 200), numbers(np.float16, 3)),
        "key": jax.random.split(jax.random.key(seed), axes),
        "log_prob": numbers(np.float32),
        "seen": numbers(int) < 99,
    }
    obs, flags = numbers(np.uint8, 9, 9), (numbers(int) < 99 for _ in range(2))
    return Transition(obs, numbers(np.int32), numbers(np.float32), *flags, obs + 1, extras)


def plain(tree):
    def of_leaf(x):
        return np.array(
            jax.random.key_data(x) if isinstance(x, jax.Array) and x.dtype.name == "key<fry>" else x
        )

    return jax.tree.map(of_leaf, tree)


@pytest.mark.usefixtures("both_sides")
@pytest.mark.parametrize("options", [{}, {"sequence_length": 2}], ids=str)
def test_only_the_named_fields_of_the_named_steps_change(options):
    old, new = make(0, (4, 2)), make(1, (2, 2))
    buf = replay.extend(replay.init(at(old, 0, 0), capacity=8, num_envs=2, **options), old)
    extras = {name: new.extras[name] for name in ("carry", "key", "seen")}
    buf = replay.overwrite(buf, np.array([[5, 2], [8, 5]]), {"obs": new.obs, "extras": extras})
    expected, new = plain(old), plain(new)
    for to, source in (((1, 0), (0, 1)), ((2, 1), (1, 1))):
        pairs = [(x.obs, *(x.extras[name] for name in extras)) for x in (expected, new)]
        for a, b in zip(*map(jax.tree.leaves, pairs), strict=True):
            a[to] = b[source]
    assert_trees_close(plain(replay.contents(buf).data), expected)


def test_what_fields_reads_can_be_written_back():
    old = make(0, (4,))
    buf = replay.extend(replay.init(at(old, 0), capacity=4), old)
    read = replay.get(buf, 3, fields="reward")
    buf = replay.overwrite(buf, 0, read.data)
    assert replay.contents(buf).data.reward.tolist() == old.reward[[3, 1, 2, 3]].tolist()


def test_an_example_without_names_is_written_whole():
    buf = replay.extend(replay.init((0, 0.0), capacity=2), (np.arange(2), np.zeros(2)))
    buf = replay.overwrite(replay.overwrite(buf, 1, (7, 0.5)), 0, (9, 9.0), mask=False)
    buf = replay.overwrite(buf, jnp.zeros(0, int), (jnp.zeros(0, int), jnp.zeros(0)))
    buf = replay.overwrite(buf, 0, (None, 2.0))
    assert [x.tolist() for x in replay.contents(buf).data] == [[0, 7], [2, 0.5]]


@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        ({"compact": True}, {"obs": 0}, "'obs' cannot be overwritten, since a compact"),
        ({"compact": True}, {"next_obs": 0}, "'next_obs' cannot be overwritten"),
        ({"track_episodes": True}, {"truncated": True}, "'truncated' cannot be overwritten"),
        ({}, {"rewards": 0.0}, "no field 'rewards'. Did you mean 'reward'"),
        ({}, {"info": 0.0}, "no field 'info'"),
        ({}, {"extras": {"cary": 0}}, r"values\['extras'\]: .* Did you mean 'carry'"),
        ({}, {"reward": np.zeros(3)}, r"values\['reward'\]: expected shape \(\)"),
        ({}, {"action": 0.5}, r"values\['action'\]: expected dtype int32"),
        ({}, {"obs": np.full((9, 9), 300)}, "300 does not fit in uint8"),
        ({}, {}, "values holds no array"),
        ({}, 1.0, r"values\['action'\] is missing"),
    ],
)
def test_bad_values(options, values, message):
    buf = replay.init(at(make(0, (1,)), 0), capacity=4, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        replay.overwrite(buf, 0, values)
