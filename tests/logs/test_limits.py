"""What is written can be read, at a cost in proportion to its size."""

import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from jaxroll import logs
from jaxroll.logs._write._files import CsvFile

LIMIT = 2**20


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.text(st.characters(exclude_characters="␀␊␍", exclude_categories=["Cs"]), min_size=1))
@example("a\nb")
@example("n" * (LIMIT - len("step,")))
def test_a_name_is_found_again_on_reopening(tmp_path_factory, name):
    assume(name not in ("step", "run"))  # which the logger refuses
    folder = tmp_path_factory.mktemp("log")
    for step in range(2):
        with logs.Logger(folder, outputs=["csv"], append=True) as logger:
            logger.log({name: 5}, step)
    assert logs.load_progress(folder, strict=True).to_dict("list") == {"step": [0, 1], name: [5, 5]}


@pytest.mark.parametrize("text", ["a␊b", "␀", "\ud800", "run-\udcff"], ids=ascii)
def test_text_that_would_not_read_back_is_refused(tmp_path, records_of, text):
    value = text if text.isprintable() else text + "␍"  # in a value, a surrogate is spelled out
    with logs.Logger(tmp_path, outputs=["csv", "jsonl"]) as logger:
        logger.record({"kept": 1})
        for call in (
            lambda: logger.log({text: 1}, 0),
            lambda: logger.log({"note": value}, 0),
            lambda: logger.record({"note": value}),
            lambda: logger.accumulate({text: 1}),
        ):
            with pytest.raises(ValueError, match="would not be read back"):
                call()
        logger.log({}, 1)
    assert (tmp_path / "progress.csv").read_text() == "step,kept\n1,1\n"
    assert (tmp_path / "progress.jsonl").read_text() == '{"step": 1, "kept": 1}\n'
    records = records_of([1.0, 2.0])
    for info, constants in [({text: np.ones(64)}, {}), (None, {text: 1}), (None, {"note": value})]:
        with (
            pytest.raises(ValueError, match="would not be read back"),
            logs.MonitorWriter(tmp_path, constants=constants) as writer,
        ):
            writer.write(records.replace(info=info))
    assert logs.load_results(tmp_path, strict=True).empty


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"a" * (LIMIT // 2): 1}, {"é" * (LIMIT // 4): 1}, "The column names"),
        ({"a": "x" * (LIMIT - 2)}, {"b": 1}, "an old row"),
        ({"a": 1}, {"b": "é" * (LIMIT // 2)}, "A line"),
    ],
)
def test_no_line_grows_past_the_readers_limit(tmp_path, first, second, cause):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        logger.log(first, 0)
        logger.record(second)
        with pytest.raises(ValueError, match=f"{cause}.*limit of {LIMIT}"):
            logger.log({}, 1)
        logger.log(first, 2)
    rows = logs.load_progress(tmp_path, strict=True).to_dict("records")
    assert rows == [{"step": 0, **first}, {"step": 2, **first}]


def test_names_that_flatten_to_one_or_to_none_are_refused(tmp_path, records_of):
    records = records_of([1.0, 2.0]).replace(info={"a": np.ones((64, 2)), "a/0": np.zeros(64)})
    with pytest.raises(ValueError, match="'a/0' is set twice"):
        logs.to_dataframe(records)
    with logs.Logger(None, outputs=[]) as logger, pytest.raises(ValueError, match="'a/b' is set"):
        logger.accumulate({"a/b": 1, "a": {"b": 2}})
    with pytest.raises(ValueError, match="cannot be named ''"):
        logs.MonitorWriter(tmp_path, constants={"": 1})


def test_a_wide_row_compares_each_name_a_few_times(tmp_path):
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(self)
            return str.__eq__(self, other)

    file = CsvFile(tmp_path / "progress.csv")
    file.start(["step"])
    for _ in range(2):
        line = file.prepare({Name(f"x{i}"): [str(i)] for i in range(500)})
    file.close()
    assert line.decode() == "," + ",".join(map(str, range(500))) + "\n"
    assert len(compared) <= 4 * 500


@pytest.mark.parametrize("method", ["record", "accumulate"])
def test_adding_a_value_takes_the_same_work_however_wide_the_row(method):
    def lines_run(name):
        events, previous = [], sys.gettrace()

        def trace(frame, event, _):
            events.append(event)
            return trace if frame.f_globals["__name__"].startswith("jaxroll") else None

        sys.settrace(trace)
        getattr(logger, method)({name: 1.0})
        sys.settrace(previous)
        return events.count("line")

    with logs.Logger(None, outputs=[]) as logger:
        counts = [lines_run(f"x{i}") for i in range(20)]
        logger.log({}, 0)
    assert 0 < counts[-1] <= counts[0]


def test_an_endless_line_is_refused_before_it_is_all_read(tmp_path):
    (tmp_path / "progress.csv").write_bytes(b"step\n1\n" + b"x" * 20 * LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"line 3.*{LIMIT} bytes"):
            logs.load_progress(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20 * LIMIT
    finally:
        tracemalloc.stop()
