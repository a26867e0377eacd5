import importlib
import inspect
import re

import jax
import pytest

from jaxroll import collector, monitor, rollout
from jaxroll._core import jit
from tests.support import stop_with_chance, walk

MODULES = "collector rollout replay episodes fifo monitor normalizer reward_scaler returns stats"
ON_THE_HOST = {"collector.example", "collector.random_policy", "episodes.unpad"}


def scope_of(function):
    """The name that some layer of a decorated function gives to `named_scope`."""
    while function is not None:
        if getattr(function, "__code__", None) is jit.scoped(scope_of).__code__:
            return inspect.getclosurevars(function).nonlocals["name"]
        function = getattr(function, "__wrapped__", None)


@pytest.mark.parametrize("name", MODULES.split())
def test_each_public_function_has_a_scope_of_its_own_name(name):
    module = importlib.import_module(f"jaxroll.{name}")
    found = {
        f"{name}.{x}": scope_of(getattr(module, x))
        for x in module.__all__
        if inspect.isfunction(getattr(module, x)) and f"{name}.{x}" not in ON_THE_HOST
    }
    assert found and found == {x: f"jaxroll.{x}" for x in found}


def test_scopes_reach_the_compiled_program():
    env, key = walk(), jax.random.key(0)

    def update(key):
        col = collector.init(env, key, num_envs=2)
        col, steps = collector.collect(col, env, stop_with_chance, 0.5, key, num_steps=4)
        buf = rollout.from_steps(steps)
        buf = rollout.finish(buf, steps.reward, steps.reward, gamma=0.9, lam=0.9)
        learn = rollout.scan(buf, key, lambda x, b: (x + b.target.sum(), 0), 0.0, num_minibatches=2)
        return col, learn, monitor.extend(monitor.init(num_envs=2), steps)

    text = jax.jit(update).lower(key).compile().as_text()
    wanted = {"collector.init", "collector.collect", "rollout.scan", "monitor.extend"}
    assert wanted <= set(re.findall(r'op_name="[^"]*?jaxroll\.([\w.]+)', text))
