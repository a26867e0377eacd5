"""Labels, from `driver.run` to the pictures and the command line; and `overwrite`."""

import json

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
from tests.test_resume import KEY, count, run, saved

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
def pictures(monkeypatch):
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
        rows = table[["run", "lr", "seed", "agent"]].assign(x=table[column].abs()).drop_duplicates()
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
    assert evaluation.lines[0].get_xdata().tolist() == [20, 40, 60]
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


def test_the_command_line_groups_by_label(swept, capsys, pictures):
    def settings_of(*flags):
        assert main(["summary", str(swept), *flags]) == 0
        return [x.split()[:3] for x in capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]]

    assert settings_of() == [["0.0003", "2", "22"], ["0.001", "2", "60"]]
    assert settings_of("--by", "seed", "--y", "eval/return") == [["0", "2", "41"], ["1", "2", "43"]]
    assert main(["plot", str(swept), "--y", "loss"]) == 0
    assert curves(pictures[0].axes[0]) == {"lr=0.0003": {-22}, "lr=0.001": {-60}}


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
        names = [text.get_text() for text in ax.get_legend().get_texts()]
        assert (names[0], names[-1], len(names)) == ("k=0", f"k={number - 1}", min(number, 20))


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (RATES, TypeError, "must be a dict"),
        ({"lr": [1, 2]}, ValueError, r"shape \(2,\), but key has the shape \(4,\)"),
        ({"lr": [1, 2, 3, float("nan")]}, ValueError, "has the value nan"),
        ({"lr": {"a": 1}}, ValueError, "Use a number or a string"),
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

    sweep(tmp_path / "inner", 5.0)
    run(tmp_path, count, {"n": 0}, overwrite=True, callback=second_job)
    assert not list(tmp_path.glob("*.set-aside"))
    with pytest.raises(ValueError, match="not both"):
        run(tmp_path, count, {"n": 0}, overwrite=True, resume=True)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run(tmp_path, count, {"n": 0})
