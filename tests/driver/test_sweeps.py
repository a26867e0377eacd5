"""Labels, from `driver.run` to the pictures and the command line; and `overwrite`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from jaxroll import Transition, logs, monitor, plot
from jaxroll._cli import main
from tests.driver.test_resume import KEY, count, run, saved

SCORES = [59.0, 61.0, 21.0, 23.0]
RATES = [1e-3, 1e-3, 3e-4, 3e-4]


def update(state, key):
    """Each step is an episode that pays the run's score."""
    score, ends = state["score"], jnp.ones(2, bool)
    step = Transition(None, None, jnp.full(2, score), ends, ~ends, None)
    return {"score": score, "monitor": monitor.add(state["monitor"], step)}, {"loss": -score}


def sweep(out, scores=SCORES, **options):
    def init(score):
        return {"score": score, "monitor": monitor.init(num_envs=2)}

    def evaluate(state, key):
        return {"return": state["score"] + 1}

    scores, step = jnp.array(scores), update
    for _ in scores.shape:
        init, step, evaluate = map(jax.vmap, (init, step, evaluate))
    key = jax.random.split(KEY, scores.shape) if scores.ndim else KEY
    return run(out, step, init(scores), key, evaluate=evaluate, evaluate_every=10, **options)


@pytest.fixture
def pictures(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # where the command line writes its picture
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: figures.append(self))
    return figures


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    sweep(out, labels={"lr": jnp.array(RATES), "seed": [0, 1, 0, 1], "agent": "ppo"})
    return out


def curves(ax):
    """The level of each curve, all of which are flat."""
    return {line.get_label(): set(line.get_ydata().tolist()) for line in ax.lines}


def drawn(source, **options):
    return plot.learning_curve(source, ax=Figure().subplots(), **options)


def test_labels_are_columns_of_every_log(swept):
    for table, column in [(logs.load_results(swept), "r"), (logs.load_progress(swept), "loss")]:
        rows = table[["run", "lr", "seed", "agent"]].assign(x=table[column].abs())
        rows = rows.dropna(subset="x").drop_duplicates()
        expected = [[i, RATES[i], i % 2, "ppo", SCORES[i]] for i in range(4)]
        assert rows.sort_values("run").to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"lr=0.0003": {22}, "lr=0.001": {60}}),
        ({"by": "seed"}, {"seed=0": {40}, "seed=1": {42}}),
        ({"by": [], "label": "all"}, {"all": {41}}),
        ({"by": "agent", "label": "x"}, {"x: agent=ppo": {41}}),
        ({"y": "loss"}, {"lr=0.0003": {-22}, "lr=0.001": {-60}}),
        ({"y": "eval/return"}, {"lr=0.0003": {23}, "lr=0.001": {61}}),
    ],
)
def test_curves_average_only_over_seeds(swept, options, expected):
    assert curves(drawn(swept, **options)) == expected


def test_a_band_covers_only_its_own_seeds(swept):
    bands = [x.get_paths()[0].vertices[:, 1] for x in drawn(swept).collections]
    assert [(y.min(), y.max()) for y in bands] == [(21, 23), (59, 61)]
    assert not drawn(swept, by=["lr", "seed"]).collections


def test_evaluations_lie_at_their_environment_steps(swept):
    evaluation, loss = drawn(swept, y="eval/return"), drawn(swept, y="loss")
    assert evaluation.lines[0].get_xdata().tolist() == [0, 20, 40, 60]
    assert (evaluation.get_xlabel(), loss.get_xlabel()) == ("environment steps", "step")


def test_the_picture_has_each_setting_and_its_evaluations(tmp_path, pictures):
    sweep(tmp_path, np.reshape(SCORES, (2, 2)), labels={"lr": [[1e-3], [3e-4]]})
    assert {ax.get_title(): curves(ax) for ax in pictures[0].axes} == {
        "training": {"lr=0.0003": {22}, "lr=0.001": {60}},
        "evaluation": {"lr=0.0003": {23}, "lr=0.001": {61}},
    }


def test_a_sweep_may_be_a_folder_for_each_run(tmp_path, pictures):
    names = ["=1+1", "=1+1", "007", "007"]  # Text stays text.
    for i, (score, name) in enumerate(zip(SCORES, names, strict=True)):
        sweep(tmp_path / str(i), score, labels={"net": name, "seed": i})
    assert curves(drawn(tmp_path)) == {"net=007": {22}, "net==1+1": {60}}
    assert curves(drawn(tmp_path, y="eval/return")) == {"net=007": {23}, "net==1+1": {61}}


def test_tables_that_were_loaded_keep_their_labels(swept):
    expected = {"lr=0.0003": {22}, "lr=0.001": {60}}
    assert curves(drawn(logs.load_results(swept))) == expected
    assert curves(drawn([x[x["l"] > 0] for x in logs.load_runs(swept).values()])) == expected
    assert list(curves(drawn(logs.load_progress(swept), y="eval/return"))) == list(expected)


@pytest.mark.parametrize("labels", [None, {"lr": ["5%", 3]}])
def test_a_run_s_monitors_are_not_seeds(tmp_path, pictures, monkeypatch, labels):
    def both(state, key):
        return {name: update(x, key)[0] for name, x in state.items()}, {"loss": 0}

    init = jax.vmap(lambda score: {"score": score, "monitor": monitor.init(num_envs=2)})
    state = {"a": init(jnp.array([1.0, 3.0])), "b": init(jnp.array([100.0, 300.0]))}
    for _ in range(2):
        run(tmp_path, jax.vmap(both), state, jax.random.split(KEY), labels=labels, overwrite=True)
    assert len(logs.load_runs(tmp_path / "1.set-aside")) == 4
    levels = sorted(map(max, curves(drawn(tmp_path)).values()))
    assert levels == ([1, 3, 100, 300] if labels else [2, 200])
    (tmp_path / ".lock").unlink()  # as `cp -r out/*` leaves it out
    assert sorted(map(max, curves(drawn(tmp_path)).values())) == levels
    monkeypatch.chdir(tmp_path / "a.monitor")
    assert sorted(map(max, curves(drawn(".")).values())) == ([1, 3] if labels else [2])
    assert len(logs.load_progress(tmp_path)) == 60


def write_rows(folder, output, *rows):
    with logs.Logger(folder, outputs=[output]) as logger:
        for step, row in enumerate(rows):
            logger.log(row, step)


@pytest.mark.parametrize("output", ["csv", "jsonl"])
def test_a_run_that_diverged_does_not_keep_its_last_good_score(tmp_path, capsys, output):
    write_rows(tmp_path, output, {"score": 80.0}, {"r": 1}, {"score": np.nan}, {"r": 1})
    assert main(["summary", str(tmp_path), "--y", "score"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[1:4] == ["2", "2", "NaN"]
    with pytest.warns(UserWarning, match=r"Left out 1 row\(s\) with no finite 'score'"):
        drawn(tmp_path, y="score")


def test_a_run_that_lacks_the_column_is_named(tmp_path):
    write_rows(tmp_path / "a", "csv", {"score": 1})
    write_rows(tmp_path / "b", "csv", {"loss": 1})
    with pytest.warns(UserWarning, match="no 'score', such as .*b$") as caught:
        drawn(tmp_path, y="score")
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="has steps and no time"):
        drawn(tmp_path / "a", y="score", x="time")


def test_one_axis_has_one_unit(tmp_path, pictures):
    write_rows(a := tmp_path / "a", "csv", *({"y": 1, "time/total_timesteps": x} for x in (8, 16)))
    write_rows(b := tmp_path / "b", "csv", {"y": 1}, {"y": 1})
    assert main(["plot", str(a), str(b), "--y", "y"]) == 0
    assert [line.get_xdata().tolist() for line in pictures[0].axes[0].lines] == [[0, 1]] * 2
    with pytest.warns(UserWarning, match="mix 'environment steps' with 'step'"):
        plot.learning_curve(b, y="y", ax=drawn(a, y="y"))


def test_a_table_of_episodes_needs_no_standard_column():
    ax = drawn(pd.DataFrame({"score": [1.0, 3.0]}), y="score", x="episodes", bins=1)
    assert ax.lines[0].get_ydata().tolist() == [2]


def test_the_command_line_groups_by_label(swept, capsys, pictures):
    def settings_of(*flags):
        assert main(["summary", str(swept), *flags]) == 0
        return [x.split()[:3] for x in capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]]

    assert settings_of() == [["0.0003", "2", "22"], ["0.001", "2", "60"]]
    assert settings_of("--by", "seed", "--y", "eval/return") == [["0", "2", "41"], ["1", "2", "43"]]
    assert main(["plot", str(swept), "--y", "loss"]) == 0
    assert curves(pictures[0].axes[0]) == {"lr=0.0003": {-22}, "lr=0.001": {-60}}


def test_a_summary_averages_within_each_folder(swept, tmp_path, capsys):
    other = shutil.copytree(swept, tmp_path / "other")
    assert main(["summary", str(swept), str(other)]) == 0
    lines = [x.split()[:4] for x in capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]]
    settings = ["0.0003", "2", "22"], ["0.001", "2", "60"]
    assert sorted(lines) == sorted([str(x), *row] for x in (swept, other) for row in settings)


@pytest.mark.parametrize("command", ["plot", "summary"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [("--y return", "Did you mean 'eval/return'"), ("--by rate", "no label 'rate'")],
)
def test_a_wrong_name_gets_the_right_ones(swept, capsys, command, flags, message):
    assert main([command, str(swept), *flags.split()]) == 1
    assert message in capsys.readouterr().err


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([1, 2.5, "a"]), st.integers(0, 99)), min_size=1))
def test_each_curve_is_the_mean_of_its_runs(runs):
    tables = [pd.DataFrame({"r": [float(r)] * 3, "l": 5, "k": k}) for k, r in runs]
    expected = {f"k={k}": np.mean([r for other, r in runs if other == k]) for k, _ in runs}
    found = {name: max(y) for name, y in curves(drawn(tables, by="k", bins=2)).items()}
    assert found == pytest.approx(expected)


def test_many_settings_have_a_colour_each():
    for number in (15, 40):
        ax = drawn([pd.DataFrame({"r": [1.0, k], "l": 5, "k": k}) for k in range(number)], by="k")
        assert len({line.get_color() for line in ax.lines}) == number
        names = [text.get_text().split()[0] for text in ax.get_legend().get_texts()]
        assert (names[0], names[-1], len(names)) == ("k=0", f"k={number - 1}", min(number, 20))


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (RATES, TypeError, "must be a dict"),
        ({"lr": [1, 2]}, ValueError, r"shape \(2,\), but key has the shape \(4,\)"),
        ({"lr": [1, 2, 3, float("nan")]}, ValueError, "has the value nan"),
        ({"lr": {"a": 1}}, ValueError, "Use a number or a string"),
        ({"x": [1, "1", 2, 3]}, ValueError, "as a number and as a string"),
        ({"step": 1}, ValueError, "cannot be named 'step'"),
        ({"loss": 1}, ValueError, "'loss'"),
    ],
)
def test_bad_labels_are_refused(tmp_path, labels, kind, message):
    with pytest.raises(kind, match=message):
        sweep(tmp_path, labels=labels)


def test_a_run_keeps_its_labels(tmp_path):
    def resume(num_updates, **options):
        return run(tmp_path, count, {"n": 0}, resume=True, num_updates=num_updates, **options)

    resume(2, labels={"lr": 0.1})
    for labels in (None, {"lr": 0.2}):
        with pytest.raises(ValueError, match="Pass the same labels"):
            resume(4, labels=labels)
    resume(4, labels={"lr": jnp.float32(0.1)})
    assert logs.load_progress(tmp_path)["lr"].tolist() == [0.1] * 4


def test_another_program_s_labels_are_left_alone(tmp_path):
    (file := tmp_path / "labels.json").write_text(json.dumps({"0": "cat"}))
    with pytest.raises(FileExistsError, match="is not jaxroll's"):
        run(tmp_path, count, {"n": 0}, labels={"lr": 1})
    run(tmp_path, count, {"n": 0})
    assert json.loads(file.read_text()) == {"0": "cat"}


def test_an_emptied_labels_file_is_reported(tmp_path):
    run(tmp_path, count, {"n": 0}, labels={"lr": 0.1})
    (tmp_path / "labels.json").write_bytes(b"")
    with pytest.warns(UserWarning, match="labels.json is empty"):
        assert set(logs.load_progress(tmp_path)["lr"]) == {0.1}


def test_overwrite_moves_the_old_run_aside_whole(tmp_path, pictures):
    (tmp_path / "notes.txt").write_text("mine")
    options = {"overwrite": True, "checkpoint_every": 100, "outputs": ["csv", "tensorboard"]}
    sweep(tmp_path, labels={"lr": RATES}, **options)
    files = (x for x in tmp_path.rglob("*") if x.is_file() and x.name not in (".lock", "notes.txt"))
    first = {x.relative_to(tmp_path): x.read_bytes() for x in files}
    run(tmp_path, count, {"n": 100}, **options)
    run(tmp_path, count, {"n": 200}, **options)
    assert {x: (tmp_path / "1.set-aside" / x).read_bytes() for x in first} == first
    assert (saved(tmp_path / "2.set-aside"), saved(tmp_path)) == (130, 230)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (line,) = drawn(tmp_path, y="n").lines  # Runs that were set aside are not taken for seeds.
    assert line.get_ydata().tolist() == list(range(200, 230))
    assert len(drawn(tmp_path / "1.set-aside").lines) == 2


def test_overwrite_leaves_other_runs_and_running_ones_alone(tmp_path, pictures):
    def second_job(_):
        with pytest.raises(FileExistsError, match="in use"):
            run(tmp_path, count, {"n": 0}, overwrite=True)

    logs.MonitorWriter(tmp_path / "other/monitor.csv").close()
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/mine.pt").touch()
    with pytest.raises(ValueError, match=r"(?s)not a jaxroll checkpoint.*checkpoint_every=False"):
        run(tmp_path, count, {"n": 0}, overwrite=True)
    assert (tmp_path / "checkpoint/mine.pt").exists()
    (tmp_path / "checkpoint").rename(tmp_path / "mine")
    run(tmp_path, count, {"n": 0}, callback=second_job)
    with pytest.raises(TypeError, match="no state"):
        run(tmp_path, count, {"n": 0}, overwrite=True, evaluate=count)
    assert not list(tmp_path.glob("*.set-aside"))
    with pytest.raises(ValueError, match="not both"):
        run(tmp_path, count, {"n": 0}, overwrite=True, resume=True)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run(tmp_path, count, {"n": 0})
