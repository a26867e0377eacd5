"""The benchmarks that run in processes of their own, at small sizes."""

import collections
import os
import re
import runpy
import subprocess
import sys

import jax
import pytest

from benchmarks import _harness, _table, programs
from benchmarks._programs import measure
from jaxroll import monitor
from tests.recipes import BLOCK


def test_nested_spans_count_once():
    assert measure.covered([(1, 2), (0, 4), (3, 5), (7, 8)]) == 6


def test_the_sides_take_turns_and_each_run_serves_all_its_rows(monkeypatch):
    seconds, calls, uses = {"jaxroll": 2, "by_hand": 3, "rejax": 5}, [], collections.Counter()

    def run(home, script, *sizes, **variables):
        side, cache = script.stem.removeprefix("dqn_"), variables["JAX_COMPILATION_CACHE_DIR"]
        calls.append(side)
        uses[cache] += 1
        time = seconds[side] + (8 if uses[cache] == 1 else 0)
        return [programs.Run(time, 1, 4, score=22 if side == "rejax" else 200)]

    monkeypatch.setattr(programs, "run", run)
    monkeypatch.setattr(programs, "find_spec", bool)
    monkeypatch.setattr(_harness, "PROGRAM_ROUNDS", 2)
    programs.side_by_side.cache_clear()
    rows = [build() for name, build in programs.rows() if "DQN" in name]
    programs.side_by_side.cache_clear()
    assert calls == ["jaxroll", "by_hand", "rejax"] * 4
    assert [row.ratios for row in rows] == [[ratio] * 2 for ratio in (1.1, 1.5, 1.3, 2.5)]
    assert ["did not learn" in row.note for row in rows] == [False, False, True, True]


def test_one_round_makes_a_row():
    row = programs.compare([programs.Run(2, 1, 4, 200)], [programs.Run(3, 1, 4, 200)], "peer")
    assert "**1.50x** (1.50-1.50)" in _table.time_cells(row)


def test_the_readme_and_its_twin_have_the_same_sizes():
    agent, twin = programs.readme_agent(), (programs.SCRIPTS / "readme_by_hand.py").read_text()
    envs, steps, minibatches, updates = (
        int(re.search(rf"num_{name}=(\d+)", agent)[1])
        for name in ("envs", "steps", "minibatches", "updates")
    )
    assert f"or ({envs}, {envs * steps * updates:_})" in twin
    assert f"NUM_STEPS, MINIBATCHES = {steps}, {minibatches}" in twin


@pytest.mark.slow
def test_a_program_is_measured_in_a_new_process(tmp_path):
    [run] = programs.run(tmp_path, programs.SCRIPTS / "dqn_rejax.py", 4, 2560, **programs.NO_CACHE)
    assert 8 <= run.score <= 500  # the range of an episode of CartPole
    assert run.programs > 0 and 0 < run.compiling < run.seconds


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the peers
@pytest.mark.parametrize(
    "name",
    ["ppo_jaxroll", "ppo_by_hand", "ppo_rejax", "dqn_jaxroll", "dqn_by_hand", "readme_by_hand"],
)
def test_the_other_programs_run(name, monkeypatch, capsys, default_promotion):
    monkeypatch.setattr(sys, "argv", [name, "4", "2560"])
    runpy.run_path(str(programs.SCRIPTS / f"{name}.py"), run_name="__main__")
    assert 8 <= float(capsys.readouterr().out) <= 500


@pytest.mark.slow
def test_two_devices_share_the_work_of_one(default_promotion):
    from benchmarks import devices

    side = devices.on_two_devices("CartPole-v1", 8, 16)
    (_, col, mon), *_ = jax.jit(side.step)(side.state)
    assert [shard.data.shape for shard in col.obs.addressable_shards] == [(4, 4)] * 2
    assert int(monitor.summary(mon)["steps"]) == 8 * 16


@pytest.mark.slow
def test_the_recipe_for_all_cores_runs(tmp_path):
    page = (programs.README.parent / "docs/scaling.md").read_text("utf-8")
    program = BLOCK.search(page)[2]
    check = "assert len(result.state[1].obs.addressable_shards) == 2"
    (tmp_path / "train.py").write_text(program + check)
    variable, count = re.search(r"(\w+)=(\d) python train.py", page).groups()
    subprocess.run(
        [sys.executable, tmp_path / "train.py"], env=os.environ | {variable: count}, check=True
    )
