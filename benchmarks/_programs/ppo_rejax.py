"""PPO on CartPole, with rejax.

python benchmarks/_programs/ppo_rejax.py [NUM_ENVS TOTAL_STEPS]
"""

import sys

import jax
import rejax
from gymnax.wrappers.purerl import LogWrapper

NUM_ENVS, TOTAL_STEPS = map(int, sys.argv[1:] or (4, 500_000))
NUM_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
NUM_UPDATES = TOTAL_STEPS // (NUM_ENVS * NUM_STEPS)


class FiveValues(LogWrapper):
    """rejax expects one `done`, where gymnax 1.1 returns `terminated` and `truncated`."""

    def step(self, *args):
        obs, state, reward, terminated, truncated, info = super().step(*args)
        return obs, state, reward, terminated | truncated, info

    def __deepcopy__(self, memo):  # rejax copies it, which gymnax's wrappers do not survive
        return self


algorithm = rejax.PPO.create(
    env="CartPole-v1",
    agent_kwargs={"activation": "tanh"},
    num_envs=NUM_ENVS,
    num_steps=NUM_STEPS,
    num_epochs=EPOCHS,
    num_minibatches=MINIBATCHES,
    learning_rate=1e-3,
    max_grad_norm=0.5,
    total_timesteps=NUM_UPDATES * NUM_ENVS * NUM_STEPS,
    eval_freq=NUM_UPDATES * NUM_ENVS * NUM_STEPS,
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
