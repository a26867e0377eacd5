import jax
import numpy as np
import pytest

from jaxroll import Transition, monitor


@pytest.fixture(scope="session")
def records_of():
    """Makes the drained records of one-step episodes with the given returns."""

    @jax.jit
    def make(returns, info):
        done = np.ones(len(returns), bool)
        zeros = np.zeros(len(returns), np.float32)
        steps = Transition(zeros, zeros, returns, done, ~done, zeros, info=info)
        mon = monitor.init(capacity=64, example=jax.tree.map(lambda x: x[0], steps))
        return monitor.drain(monitor.extend(mon, steps))[1]

    return lambda returns, info=None: make(jax.numpy.asarray(returns, "float32"), info)
