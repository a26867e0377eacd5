import jax
import numpy as np
import pytest

from jaxroll import collector, envs
from tests.envs.support import (
    SUITE_MARKS,
    assert_as_package,
    assert_same,
    numpy_rules,
    run,
    run_recipe,
    trace,
)
from tests.support import assert_trees_close

pytestmark = SUITE_MARKS


def compare(game, **sizes):
    init, move = jax.jit(game.init), jax.jit(game.step)

    def observe(state):
        mask, player = state.legal_action_mask, state.current_player
        return state, {"obs": state.observation, "action_mask": mask, "player": player}

    def step(key, state, action):
        assert state.legal_action_mask[action]
        state = move(state, action, key)
        return *observe(state), np.squeeze(state.rewards), state.terminated, False

    return assert_as_package(envs.from_pgx(game), lambda key: observe(init(key)), step, **sizes)


def test_players_take_turns_and_each_has_a_reward():
    import pgx

    steps = compare(pgx.make("tic_tac_toe"), num_steps=20)
    won = steps.reward.any(-1)
    assert won.any() and (steps.reward[won].argmax(-1) == steps.obs["player"][won]).all()


def test_chance_comes_from_the_steps_key():
    import pgx

    steps = compare(pgx.make("minatar-breakout"), num_steps=60, num_envs=2)  # has sticky actions
    assert steps.reward.shape == (60, 2)


def test_a_move_cap_decides_the_game():
    from pgx.go import Go

    steps = compare(Go(size=3, max_terminal_steps=3), num_steps=5, num_envs=2)
    assert steps.terminated[2].any() and abs(steps.reward[steps.terminated]).all()


def test_the_timer_of_freeway_truncates():
    env = envs.from_pgx("minatar-freeway")
    _, steps = run(envs.with_state(env, lambda raw: raw.terminated), num_envs=1, num_steps=2502)
    assert_same(steps.truncated, steps.next_obs["state"])
    assert steps.truncated.nonzero()[0].tolist() == [env.max_steps - 1]
    assert not steps.terminated.any()


def test_the_self_play_recipe_gives_each_move_its_players_result():
    names = run_recipe("from_pgx")
    steps, mask, result = jax.device_get([names[name] for name in ("steps", "mask", "result")])
    assert set(result[mask]) == {-1, 0, 1}
    for i, length in enumerate(mask.sum(0)):
        assert steps.terminated[length - 1, i]
        assert_same(
            result[:length, i], steps.reward[length - 1, i, steps.obs["player"][:length, i]]
        )


def test_it_traces_with_x64():
    with jax.enable_x64(True):
        steps = trace(envs.from_pgx("kuhn_poker"))
    assert steps.reward.dtype == np.float32 and steps.obs["player"].dtype == np.int32


def test_bad_input_is_named():
    import pgx
    from pgx.experimental import auto_reset

    game = pgx.make("tic_tac_toe")
    game.step = jax.jit(auto_reset(game.step, game.init))
    with pytest.raises(ValueError, match="wrapped in auto_reset"):
        envs.from_pgx(game)
    with pytest.raises(ValueError, match="Did you mean 'tic_tac_toe'"):
        envs.from_pgx("tictactoe")
    with pytest.raises(TypeError, match="got int"):
        envs.from_pgx(3)
    env = envs.from_pgx("tic_tac_toe")
    with pytest.raises(ValueError, match="evaluate needs max_steps"):
        collector.evaluate(
            env, collector.random_policy(env), None, jax.random.key(0), num_episodes=1
        )


def test_a_search_sees_the_live_board_and_steps_as_pgx_does():
    import pgx

    game = pgx.make("tic_tac_toe")
    env = envs.with_state(envs.from_pgx(game))
    key, moves = jax.random.key(0), np.arange(9, dtype=np.int32)
    col = collector.init(env, key, num_envs=16)

    def look_ahead(state, key):
        """Tries each move, and draws one of the best. An illegal one loses."""
        children, steps = jax.vmap(lambda move: envs.step(state, env, move, key))(moves)
        return jax.random.categorical(key, 100 * steps.reward[:, state.obs["player"]]), children.raw

    def policy(stale, obs, key):
        state = jax.lax.cond(stale, lambda: col.obs["state"], lambda: obs["state"])
        return jax.vmap(look_ahead)(state, jax.random.split(key, 16))

    def illegal(steps):
        return ~np.take_along_axis(steps.obs["obs"]["action_mask"], steps.action[..., None], -1)

    play = jax.jit(lambda stale: collector.collect(col, env, policy, stale, key, num_steps=9)[1])
    steps = play(False)
    assert illegal(play(True)).sum() > 10 and illegal(steps).sum() == 0
    assert steps.terminated[:-1].any()

    def children(state):
        return jax.vmap(game.step, (None, 0))(state, moves)

    with numpy_rules():
        expected = jax.jit(jax.vmap(jax.vmap(children)))(steps.obs["state"].raw)
    assert_trees_close(steps.extras, expected)
