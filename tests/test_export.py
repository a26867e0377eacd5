"""A policy and its normalizer go through `jax.export`."""

import re
import subprocess
import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import checkpoint, normalizer, sharding
from tests.recipes import recipe

PLATFORMS = ("cpu", "cuda", "tpu")
LOAD_WITHOUT_JAXROLL = """
import pathlib, sys
sys.modules["jaxroll"] = sys.modules["flax"] = None  # so that importing them fails
import jax, numpy as np

def load(name):
    return jax.export.deserialize(bytearray(pathlib.Path(name).read_bytes()))

obs, leaves = dict(np.load("obs.npz")), list(np.load("leaves.npz").values())
np.save("actions.npy", [load("closed").call(obs), load("open").call(leaves, obs)])
"""


class Network(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = jnp.concatenate([obs["x"], obs["image"].reshape(-1, 4).astype("float32")], -1)
        return jnp.where(obs["legal"], nn.Dense(5)(x), -jnp.inf)


def observations(size, seed):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(100, [0.1, 1, 50], (size, 3)).astype(np.float32),
        "image": rng.integers(0, 256, (size, 2, 2), np.uint8),
        "legal": rng.random((size, 5)) < 0.8,
    }


SEEN = observations(64, 0)
ONE = jax.tree.map(lambda x: x[0], SEEN)
BATCH = jax.export.symbolic_args_specs(SEEN, "batch, ...")


def normalized(obs):
    return {x: (obs[x] - SEEN[x].mean(0, float)) / SEEN[x].std(0, float) for x in ("x", "image")}


def actions(params, obs):
    z, dense = normalized(obs), jax.device_get(params["params"]["Dense_0"])
    logits = np.hstack([z["x"], z["image"].reshape(-1, 4)]) @ dense["kernel"] + dense["bias"]
    return np.where(obs["legal"], logits, -np.inf).argmax(-1)


def serialized(function, *args):
    return jax.export.export(jax.jit(function), platforms=PLATFORMS)(*args).serialize()


def load(data):
    """Also checks that the program runs on one device of any platform."""
    exported = jax.export.deserialize(data)
    text = exported.mlir_module()
    assert (exported.platforms, exported.nr_devices) == (PLATFORMS, 1)
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"shape_assertion"}
    assert "frontend_attributes" not in text
    return exported


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint from a mesh, the state in it, and what the recipe makes of it."""

    def init():
        norm = normalizer.update(normalizer.init(ONE), SEEN)
        params = Network().init(jax.random.key(0), jax.tree.map(jnp.asarray, SEEN))
        return {"params": params, "norm": norm, "other": jnp.ones(3)}

    state = sharding.create(init, mesh=jax.sharding.Mesh(jax.devices()[:4], ("env",)))
    checkpoint.save(folder := tmp_path_factory.mktemp("trained"), state)
    data = recipe("checkpoints.md", "export_policy")(folder, Network(), ONE)
    return state["params"], checkpoint.restore(folder, normalizer.init(ONE), at="norm"), data


def test_the_recipe_s_policy_takes_any_batch(trained):
    params, _, data = trained
    for obs in (observations(1, 1), observations(200, 2)):
        np.testing.assert_array_equal(load(data).call(obs), actions(params, obs))


def test_a_normalizer_may_be_an_argument(trained):
    norm, obs = trained[1], observations(7, 3)

    def there_and_back(norm, obs):
        z = normalizer.apply(norm, obs)
        return z, normalizer.invert(norm, z)

    z, back = load(serialized(there_and_back, normalizer.init(ONE), BATCH)).call(norm, obs)
    for name, wanted in normalized(obs).items():
        np.testing.assert_allclose(z[name], wanted, atol=1e-4)
        np.testing.assert_allclose(back[name], obs[name], atol=1e-4)


@pytest.mark.parametrize("batch", [SEEN, BATCH], ids=["fixed", "symbolic"])
def test_a_normalizer_goes_on_learning_in_an_export(batch):
    empty = normalizer.init(ONE)
    norm = load(serialized(normalizer.update, empty, batch)).call(empty, SEEN)
    assert int(norm.count) == 64
    wanted = jax.tree.map(lambda x: (x.mean(0, float), x.std(0, float)), SEEN)
    got = jax.tree.map(lambda *x: tuple(map(np.asarray, x)), norm.mean, norm.std)
    chex.assert_trees_all_close(got, wanted, rtol=1e-5)


def test_a_process_with_only_jax_gets_the_same_actions(trained, tmp_path):
    params, norm, data = trained
    leaves, structure = jax.tree.flatten(jax.device_get((params, norm)))

    def policy(leaves, obs):
        params, norm = structure.unflatten(leaves)
        return Network().apply(params, normalizer.apply(norm, obs)).argmax(-1)

    (tmp_path / "closed").write_bytes(data)
    (tmp_path / "open").write_bytes(serialized(policy, leaves, BATCH))
    np.savez(tmp_path / "obs.npz", **(obs := observations(50, 4)))
    np.savez(tmp_path / "leaves.npz", *leaves)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_JAXROLL], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "actions.npy"), [actions(params, obs)] * 2)
