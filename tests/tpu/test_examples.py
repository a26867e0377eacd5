"""The examples' whole updates, through the TPU compiler."""

import importlib
import re

import jax
import pytest

from jaxroll import sharding

pytestmark = pytest.mark.tpu


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "her"])
@pytest.mark.parametrize(
    ("chips", "topology"), [(1, "v5e:2x2"), (4, "v5e:2x2"), (256, "v5e:16x16")]
)
def test_updates_compile_and_move_only_small_things(tpu, name, chips, topology):
    module = importlib.import_module(f"jaxroll.examples.{name}")
    options = {"capacity": 2**22 * chips} if name != "ppo" else {}
    config = module.Config(devices=chips, num_envs=32 * chips, **options)
    mesh = tpu.mesh(chips, topology=topology, axis_name="env")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        agent = module.build(config, config.make_env())
        key = jax.eval_shape(jax.random.key, 0)
        state, update = jax.eval_shape(agent.init, key), agent.update
        if chips > 1:
            update = sharding.data_parallel(update, state, mesh=mesh)
        placed = tpu.place(state, mesh, sharding.specs(state))
        compiled = tpu.compile(update, placed, tpu.place(key, mesh))
    collectives = set(
        re.findall(r" (all-[a-z-]+?|collective-permute)(?:-start)?\(", compiled.as_text())
    )
    assert collectives == ({"all-reduce"} if chips > 1 else set())
    if name in ("dqn", "sac"):  # rows of 9 or 11 words get one copy, padded to 16
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes
