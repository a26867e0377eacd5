"""A script that is run twice must not join two runs."""

import itertools

import jax
import jax.numpy as jnp
import pytest

from jaxroll import logs

CURES = r"earlier run.*another path.*append=True"


def contents(folder):
    return {x: x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def write(path, records_of, value, num_runs=None, **options):
    with logs.MonitorWriter(path, num_runs=num_runs, **options) as writer:
        # Only the last run has episodes.
        writer.write(records_of([value] * 2), run=num_runs and num_runs - 1)


@pytest.mark.parametrize("name", ["", "ppo[1]", "my_monitor.csv"])
@pytest.mark.parametrize(("first", "second"), [(None, None), (2, 2), (None, 2), (2, None), (3, 2)])
def test_a_second_monitor_log_is_refused(tmp_path, records_of, name, first, second):
    write(tmp_path / name, records_of, 1.0, first)
    with max(tmp_path.iterdir()).open("a") as file:
        file.write("7,")  # Opening the log would set this aside.
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=CURES):
        logs.MonitorWriter(tmp_path / name, num_runs=second)
    assert contents(tmp_path) == before


def test_append_continues_a_monitor_log(tmp_path, records_of):
    write(tmp_path, records_of, 1.0, append=True)
    write(tmp_path, records_of, 100.0, append=True)
    assert logs.load_results(tmp_path)["r"].tolist() == [1, 1, 100, 100]


def test_other_names_and_logs_without_rows_are_no_obstacle(tmp_path, records_of):
    with logs.MonitorWriter(tmp_path, num_runs=2) as writer:
        writer.write(jax.vmap(records_of)(jnp.ones((2, 2))))
        writer.rewind(dict.fromkeys(writer.position, 0))
    logs.Logger(tmp_path, outputs=["csv", "jsonl", "tensorboard"]).close()
    names = ["monitor.csv", "eval", "train_eval", "train", "10", "1", "0"]
    for name in names:
        write(tmp_path / name, records_of, 5.0)
    with logs.Logger(tmp_path, outputs=["csv", "jsonl", "tensorboard"]) as logger:
        logger.log({"x": 1}, 0)
    assert logs.load_results(tmp_path)["r"].tolist() == [5] * 2 * len(names)
    assert len(logs.load_progress(tmp_path)) == 1


@pytest.mark.parametrize(
    ("first", "run", "second"),
    [
        *itertools.product(["csv", "jsonl"], [None], ["csv", "jsonl", ["tensorboard", "csv"]]),
        *itertools.product(["tensorboard"], [None, 3], ["tensorboard", ["csv", "tensorboard"]]),
    ],
)
def test_a_second_logger_is_refused(tmp_path, first, run, second):
    with logs.Logger(tmp_path, outputs=first) as logger:
        logger.log({"x": 1}, 0, run=run)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=CURES):
        logs.Logger(tmp_path, outputs=second)
    logs.Logger(tmp_path, outputs=["stdout", print]).close()
    assert contents(tmp_path) == before
    logs.Logger(tmp_path, outputs=second, append=True).close()


def test_another_writer_s_event_file_is_no_obstacle_while_it_is_empty(tmp_path):
    from tensorboardX import SummaryWriter

    SummaryWriter(str(tmp_path)).close()
    assert list(tmp_path.glob("*.tfevents.*"))
    logs.Logger(tmp_path, outputs="tensorboard").close()
