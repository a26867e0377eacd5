"""Data and toy environments that several test files share."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxroll import Transition, envs


def random_steps(seed, shape, reward_axes=(), end_rate=0.2):
    """NumPy steps whose `action` numbers them, with both flags set now and then."""
    rng = np.random.default_rng(seed)

    def floats(*axes):
        return rng.normal(size=shape + axes).astype(np.float32)

    return Transition(
        obs=floats(2),
        action=np.arange(np.prod(shape), dtype=np.int32).reshape(shape),
        reward=floats(*reward_axes),
        terminated=np.asarray(rng.random(shape) < end_rate),
        truncated=np.asarray(rng.random(shape) < end_rate),
        next_obs=floats(2),
    )


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


def assert_trees_close(actual, expected, tolerance=0.0):
    def plain(x):
        typed = hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if typed else x)

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        assert plain(a).shape == plain(b).shape, path
        np.testing.assert_allclose(plain(a), plain(b), tolerance, tolerance, err_msg=str(path))


def _walk_reset(key):
    start = jnp.stack([jnp.float32(0), jax.random.uniform(key, dtype=jnp.float32)])
    return start, start


def _walk_step(key, state, action):
    state = state.at[0].add(1.0)
    return state, state, state[0], action == 1, {"time": state[0]}


def walk(max_steps=3):
    """Observes (time, a number drawn at the start), is rewarded the time, ends on action 1."""
    return envs.from_functions(
        _walk_reset, _walk_step, max_steps=max_steps, action_space=envs.Discrete(2)
    )


def stop_with_chance(chance, obs, key):
    return jax.random.bernoulli(key, chance, obs.shape[:1]).astype(jnp.int32), None


def in_two_processes(module, folder, prefix):
    """Runs `python -m module folder RANK` for two ranks, and returns their last lines as JSON."""
    command = [*prefix, sys.executable, "-m", module, folder]
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "0"], **options) as first,
        subprocess.Popen([*command, "1"], **options) as second,
    ):
        try:
            outputs = [x.communicate(timeout=600)[0] for x in (first, second)]
        finally:
            first.kill()
            second.kill()
    assert first.returncode == second.returncode == 0
    return [json.loads(text.splitlines()[-1]) for text in outputs]


@contextlib.contextmanager
def compilations(lowerings=False):
    """Yields the names of the programs that XLA compiles in the block, or that are also lowered."""
    found = []
    events = ("backend_compile_duration", *["jaxpr_to_mlir_module_duration"] * lowerings)

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith(events):
            found.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
