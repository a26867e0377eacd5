"""Double DQN on CartPole, with rejax.

python benchmarks/_programs/dqn_rejax.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import jax
import rejax
from gymnax.wrappers.purerl import LogWrapper

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (16, 65_536))
CAPACITY, WARM_UP, BATCH_SIZE = 65_536, 2048, 256


class FiveValues(LogWrapper):
    """rejax expects one `done`, where gymnax 1.1 returns `terminated` and `truncated`."""

    def step(self, *args):
        obs, state, reward, terminated, truncated, info = super().step(*args)
        return obs, state, reward, terminated | truncated, info

    def __deepcopy__(self, memo):  # rejax copies it, which gymnax's wrappers do not survive
        return self


def sample(buffer, size, key):
    """Draws with replacement, as the other sides do. Its own way ranks the whole buffer."""
    index = jax.random.randint(key, (size,), 0, buffer.num_entries)
    return jax.tree.map(lambda x: x[index], buffer.data)


rejax.buffers.ReplayBuffer.sample = sample
algorithm = rejax.DQN.create(
    env="CartPole-v1",
    agent_kwargs={"activation": "relu"},
    num_envs=NUM_ENVS,
    buffer_size=CAPACITY,
    fill_buffer=WARM_UP,
    batch_size=BATCH_SIZE,
    learning_rate=1e-3,
    max_grad_norm=10.0,
    polyak=0.95,
    total_timesteps=TOTAL_STEPS,
    eval_freq=TOTAL_STEPS,
    skip_initial_evaluation=True,
)
# In place of its evaluation, which would compile a second loop: each environment's last episode.
algorithm = algorithm.replace(
    env=FiveValues(algorithm.env),
    eval_callback=lambda _, state, key: state.env_state.returned_episode_returns,
)

if __name__ == "__main__":
    _, returns = jax.jit(algorithm.train)(jax.random.key(0))
    print(jax.device_get(returns).mean())
