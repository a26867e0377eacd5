import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxroll import logs, monitor


@pytest.fixture
def rows():
    return []


@pytest.fixture
def logger(rows):
    with logs.Logger(None, outputs=[lambda row, step: rows.append({"step": step, **row})]) as it:
        yield it


def test_every_output_gets_the_row(tmp_path, capsys):
    count = monitor.summary(monitor.init())["steps"]
    metrics = {
        "loss": {"value": jnp.float32(0.1), "agents": jnp.array([1, 2], jnp.bfloat16)},
        "count": count,
        "mean": np.nan,
    }
    with logs.Logger(tmp_path, outputs=["stdout", "csv", "jsonl"]) as logger:
        logger.log(metrics, 2**40)
    assert (tmp_path / "progress.csv").read_text() == (
        "step,loss/value,loss/agents/0,loss/agents/1,count,mean\n1099511627776,0.1,1.0,2.0,0,nan\n"
    )
    row = json.loads((tmp_path / "progress.jsonl").read_text())
    assert list(row.values()) == [2**40, 0.1, 1, 2, 0, None]
    lines = capsys.readouterr().out.splitlines()
    assert len({len(line) for line in lines}) == 1
    assert lines[2].split() == ["|", "loss/value", "|", "0.1", "|"]


def test_late_keys_and_reopening_keep_every_row(tmp_path):
    for step, metrics in enumerate([{"a": 1}, {"b": 2}, {"b": 3, "a": 4}]):
        with logs.Logger(tmp_path, outputs=["csv"], append=True) as logger:
            logger.log(metrics, step)
    assert (tmp_path / "progress.csv").read_text() == "step,a,b\n0,1,\n1,,2\n2,4,3\n"


def test_a_key_set_twice_is_refused_and_the_row_survives(logger, rows):
    logger.accumulate({"x": 1.0})
    logger.record({"a": {"b": 1}})
    for again in (logger.record, lambda metrics: logger.log(metrics, 0)):
        for name in ("a/b", "x/mean"):
            with pytest.raises(ValueError, match=f"'{name}' is set twice"):
                again({"other": 0, name: 2})
    logger.log({}, 0)
    logger.log({"a/b": 3}, 1)
    assert [row["a/b"] for row in rows] == [1, 3]
    assert "other" not in rows[0]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(-10, 10), max_size=4), min_size=1).filter(any))
def test_accumulated_statistics(batches):
    rows = []
    with logs.Logger(None, outputs=[lambda row, _: rows.append(row)]) as logger:
        for batch in batches:
            logger.accumulate({"x": 1e6 + np.array(batch)})
        logger.log({}, 0)
    x = 1e6 + np.concatenate(batches)
    assert list(rows[0]) == ["x/mean", "x/std", "x/min", "x/max", "x/count"]
    expected = [x.mean(), x.std(), x.min(), x.max(), x.size]
    np.testing.assert_allclose(list(rows[0].values()), expected, rtol=0, atol=1e-7)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text("=+-@'\",; \t\r\n\0aé1e.", min_size=1, max_size=6))
@example("=SUM(A1)")
@example("007")
@example("True")
@example("nan")
@example(" ")
def test_text_stays_text(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("log")
    with logs.Logger(folder, outputs=["csv", "jsonl"]) as logger:
        logger.log({text: text, "number": -1.5}, 0)
    with (folder / "progress.csv").open(newline="", encoding="utf-8") as file:
        names, cells = csv.reader(file)
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in (names[1], cells[1]))
    for name in ("progress.csv", "progress.jsonl"):
        frame = logs.load_progress(folder / name, strict=True)
        assert frame.to_dict("records") == [{"step": 0, text: text, "number": -1.5}]


def test_bad_input(logger, tmp_path):
    for metrics, step, error, message in [
        ({"step": 1}, 0, ValueError, "'step'"),
        ({"z": 1j}, 0, TypeError, "'z'"),
        ({"k": jax.random.key(0)}, 0, TypeError, "'k'"),
        ([1.0], 0, TypeError, "dict"),
        ({"a": 1}, 0.5, TypeError, "step"),
    ]:
        with pytest.raises(error, match=message):
            logger.log(metrics, step)
    with pytest.raises(TypeError, match=r"logs\.stream"):
        jax.jit(lambda x: logger.log({"x": x}, 0))(1.0)
    with pytest.raises(ValueError, match="'wandb'"):
        logs.Logger(tmp_path, outputs=["wandb"])
    with pytest.raises(ValueError, match="directory"):
        logs.Logger(None)
    with logs.Logger(tmp_path) as other, pytest.raises(ValueError, match="limit"):
        other.log({"text": "x" * 2**21}, 0)
    logger.record({"forgotten": 1})
    with pytest.warns(UserWarning, match="forgotten"):
        logger.close()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_reads_the_events_and_follows_a_rewind(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read(folder, tag):
        return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars(tag)]

    outputs = ["tensorboard", "csv", "jsonl"]
    with logs.Logger(tmp_path, outputs=outputs) as logger:
        logger.log({"loss": {"pi (a)": 0.5}, "note": "hi"}, 1)
        logger.log({"x": 7}, 2**33, run=1)
        position = logger.position
        logger.log({"loss": {"pi (a)": 9.0}}, 2)
        logger.log({"loss": {"pi (a)": 9.0}}, 3)
        assert read(tmp_path, "loss/pi (a)") == [(1, 0.5), (2, 9), (3, 9)]
    with logs.Logger(tmp_path, outputs=outputs, append=True) as logger:
        logger.rewind(position)
        logger.log({"loss": {"pi (a)": 0.25}}, 2)
    assert read(tmp_path, "loss/pi (a)") == [(1, 0.5), (2, 0.25)]
    assert read(tmp_path / "run_1", "x") == [(2**33, 7)]
    (note,) = EventAccumulator(str(tmp_path)).Reload().Tensors("note/text_summary")
    assert note.tensor_proto.string_val == [b"hi"]
    for name in ("progress.csv", "progress.jsonl"):
        assert logs.load_progress(tmp_path / name)["step"].tolist() == [1, 2**33, 2]


def test_a_closed_terminal_costs_no_row(tmp_path, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    with logs.Logger(tmp_path, outputs=["stdout", "csv"]) as logger, monkeypatch.context() as patch:
        patch.setattr("sys.stdout.write", closed)
        with pytest.raises(BrokenPipeError):
            logger.log({"loss": 0.5}, 1)
    assert logs.load_progress(tmp_path)["loss"].tolist() == [0.5]


def test_a_lone_surrogate_in_a_value_is_spelled_out(tmp_path):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        logger.log({"file": "run-\udcff"}, 1)
    assert logs.load_progress(tmp_path)["file"].tolist() == ["run-\\udcff"]
