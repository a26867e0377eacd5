"""Plain NumPy models, in float64, one step at a time."""

import numpy as np


def backwards(steps, step):
    """Fills `[T, N]` with `step(t, n, later)`, where `later` is None at an end."""
    done = np.asarray(steps.terminated | steps.truncated)
    result = np.zeros(done.shape)
    for t, n in reversed(list(np.ndindex(done.shape))):
        result[t, n] = step(t, n, None if done[t, n] or t == len(done) - 1 else result[t + 1, n])
    return result


def td_target(steps, next_value, gamma):
    return np.float64(steps.reward) + gamma * np.where(steps.terminated, 0, np.float64(next_value))


def gae(steps, value, next_value, gamma, lam):
    error = td_target(steps, next_value, gamma) - value
    return backwards(steps, lambda t, n, later: error[t, n] + gamma * lam * (later or 0))


def window(steps, t, n, length):
    """The times from `t` on, up to `length` of them, until the episode or the data ends."""
    times = [t]
    while len(times) < length and t + 1 < len(steps.reward):
        if steps.terminated[t, n] or steps.truncated[t, n]:
            break
        t += 1
        times.append(t)
    return times


def n_step(steps, t, n, length, gamma):
    """Returns the discounted reward, the discount and the last time of a window."""
    times = window(steps, t, n, length)
    reward = sum(gamma**k * float(steps.reward[time, n]) for k, time in enumerate(times))
    return reward, 0 if steps.terminated[times[-1], n] else gamma ** len(times), times[-1]


def episodes(steps):
    """Returns `(last time, environment, first time)` of each finished episode, in order."""
    found, first = [], np.zeros(steps.reward.shape[1], int)
    for t, n in np.argwhere(steps.terminated | steps.truncated):
        found.append((t, n, first[n]))
        first[n] = t + 1
    return found


def running_returns(steps, gamma):
    total, result = np.zeros(steps.reward.shape[1]), []
    for reward, done in zip(steps.reward, steps.terminated | steps.truncated, strict=True):
        result.append(gamma * total + reward)
        total = np.where(done, 0, result[-1])
    return np.array(result)
