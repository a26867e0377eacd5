import csv
import io
import json
import math
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import logs

HEADER = '#{"t_start": 100.5, "env_id": "Toy-v0"}'
ROWS = ["r,l,t", "1.5,10,0.25", "-2.0,1000,1.5", "300.125,7,2.75"]
EPISODES = [[1.5, 10, 0.25], [-2.0, 1000, 1.5], [300.125, 7, 2.75]]
PLAIN = "\n".join([HEADER, *ROWS, ""])
QUOTED_HEADER = '"#{""t_start"": 100.5"," ""env_id"": ""Toy-v0""}",\n'
BODY = "\n".join([*ROWS, ""])


def save(folder, content, name="monitor.csv"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def episodes(frame):
    assert [frame[name].dtype for name in "rlt"] == [np.float64, np.int64, np.float64]
    return frame[["r", "l", "t"]].to_numpy().tolist()


DIALECTS = {
    "plain": PLAIN,
    "lf header, crlf rows": HEADER + "\n" + BODY.replace("\n", "\r\n"),
    "cr cr lf": HEADER + "\r\n" + BODY.replace("\n", "\r\r\n"),
    "cr only": PLAIN.replace("\n", "\r"),
    "bom": "\ufeff" + PLAIN,
    "utf-16": PLAIN.encode("utf-16"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,,\n \n"),
    "openai baselines": '# {"t_start": 100.5, "env_id": "Toy-v0"} \n' + BODY,
    "quoted header": QUOTED_HEADER + BODY,
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "padded": HEADER + "\n" + BODY.replace(",", " , "),
    "all quoted": QUOTED_HEADER + "".join('"' + r.replace(",", '","') + '"\n' for r in ROWS),
    "semicolons": "sep=;\n" + QUOTED_HEADER.replace(",", ";") + BODY.replace(",", ";"),
    "decimal commas": HEADER + "\n" + BODY.replace(",", ";").replace(".", ","),
    "capitals": PLAIN.replace("r,l,t", "R,L,T"),
    "title": "2024 runs, seed 1,,\n\n# Exported: today\n" + PLAIN,
    "tabs": HEADER + "\n" + BODY.replace(",", "\t"),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_dialects_give_the_same_episodes(tmp_path, content):
    frame = logs.load_results(save(tmp_path, content), strict=True)
    assert list(frame.columns) == ["index", "r", "l", "t"]
    assert episodes(frame) == EPISODES


UNICODE = ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"]


def encoded(text, encoding):
    return ("\ufeff" * encoding.startswith("utf-16") + text).encode(encoding)


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("text", ["é", "€", "Ã", "µ±½", "¿¡§¶", "\x1b[0mß", "coding: latin-1 œ"])
@pytest.mark.parametrize("padding", [0, 2000], ids=["short", "long"])
def test_one_odd_cell_decides_the_encoding(tmp_path, encoding, text, padding):
    cells = ["a"] * padding + [text]
    save(tmp_path, encoded("\n".join(["x", *cells, ""]), encoding), "progress.csv")
    assert logs.load_progress(tmp_path, strict=True).to_dict("list") == {"x": cells}


@pytest.mark.parametrize("encoding", UNICODE)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.text(st.characters(min_codepoint=0x80, exclude_categories=["Cs"]), min_size=1))
def test_unicode_is_never_taken_for_windows_1252(tmp_path_factory, encoding, text):
    content = encoded(json.dumps({"x": text}, ensure_ascii=False) + "\n", encoding)
    folder = save(tmp_path_factory.mktemp("log"), content, "progress.json")
    assert logs.load_progress(folder, strict=True)["x"].tolist() == [text]


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_log_torn_inside_a_character_keeps_its_other_text(tmp_path, encoding):
    whole = HEADER + "\nr,l,t,note\n1,1,1,é\n2,2,2,"
    is_utf8 = encoding.startswith("utf-8")
    content = encoded(whole + ("é日🙂" if is_utf8 else "é日語"), encoding)
    for size in range(len(encoded(whole, encoding)), len(content)):
        save(tmp_path, content[:size])
        if is_utf8 or size % 2 == 0:
            with pytest.warns(UserWarning, match="line 4.*no line end"):
                assert logs.load_results(tmp_path)["note"].tolist() == ["é"]
        else:  # Logs are not written in UTF-16, so no kill leaves this.
            with pytest.raises(logs.LoadMonitorResultsError, match="BOM"):
                logs.load_results(tmp_path)


def test_a_row_in_no_encoding_is_named_and_left_out(tmp_path):
    save(tmp_path, f"{HEADER}\nr,l,t,note\n1,2,3,é\n".encode() + b"\x81\xff\n")
    with pytest.warns(UserWarning, match="line 4"):
        frame = logs.load_results(tmp_path)
    assert episodes(frame) == [[1, 2, 3]]
    assert frame["note"].tolist() == ["é".encode().decode("latin-1")]


def test_quoted_cells_may_be_padded_or_long(tmp_path):
    long = "x," * 100_000
    rows = [f'1, "{long}" ', '2, " a, ""b"" "', '3, "a', '4,"a" "b"']
    save(tmp_path, "\n".join(["step,note", *rows, ""]), "progress.csv")
    with pytest.warns(UserWarning, match="(?s)line 4: its quotes.*line 5: its quotes"):
        assert logs.load_progress(tmp_path)["note"].tolist() == [long, ' a, "b" ']


def test_json_log(tmp_path):
    rows = [json.dumps(dict(zip("rlt", row, strict=True))) for row in EPISODES]
    bad = ['{"r": 1, "l": 2}', '{"r": "x", "l": 2, "t": 3}', "[1]", '{"r": 1']
    save(tmp_path, "\n".join([HEADER[1:], *rows, *bad, ""]), "0.monitor.json")
    with pytest.warns(UserWarning, match="(?s)4 damaged.*line 5.*line 8"):
        assert episodes(logs.load_results(tmp_path)) == EPISODES


def test_text_in_a_json_log_is_not_taken_for_a_number(tmp_path):
    save(tmp_path, HEADER[1:] + '\n{"r": "1,234", "l": 2, "t": 3}\n', "monitor.json")
    with pytest.warns(UserWarning, match="line 2: r is .*1,234.*not a number"):
        assert episodes(logs.load_results(tmp_path)) == []


def test_files_merge_on_wall_time(tmp_path):
    folder = save(tmp_path / "run[1]", PLAIN, ".monitor.csv")
    save(folder, '#{"t_start": 100}\nr,l,t\n9,9,1.0\n', "0.0.monitor.csv")
    save(folder, '#{"t_start": 101}\nr,l,t\n', "1.monitor.csv")
    save(folder, "", "2.monitor.csv")
    save(folder, "not a log", "notes.csv")
    assert len(logs.get_monitor_files(folder)) == 4
    frame = logs.load_results(folder)
    assert episodes(frame) == [[1.5, 10, 0.75], [9, 9, 1], [-2, 1000, 2], [300.125, 7, 3.25]]
    assert frame["index"].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("content", ["", HEADER + "\n", HEADER + "\nr,l,t\r\n"])
def test_empty_logs_have_numeric_columns(tmp_path, content):
    assert episodes(logs.load_results(save(tmp_path, content))) == []


@pytest.mark.parametrize("end", ["\n", "\n\n"], ids=["clean", "line by line"])
def test_extra_columns_are_kept(tmp_path, end):
    rows = ["r,l,t,won,note", '1,2,3,True,"a, ""b"""', "nan,2,4,False,NA", '1,2,5,True,"[1\n 2]"']
    for count in (2, 3, 4):
        frame = logs.load_results(save(tmp_path, "\n".join([HEADER, *rows[:count]]) + end))
        assert frame["note"].tolist() == ['a, "b"', "NA", "[1\n 2]"][: count - 1]
        assert frame["won"].tolist() == [True, False, True][: count - 1]


@pytest.mark.parametrize(
    "row",
    [
        "12.5,3",
        "-",
        "1,2,3,4",
        "1,2,3.04.5,6,7",
        "1,2,3\r4,5,6",
        "\0\0\0001,2,3",
        "1,2,3\0\0",
        "x,2,3",
        "True,2,3",
        ",2,3",
        "1,2.5,3",
        "1,1.000,3",
        "1,-2,3",
        "1,2,nan",
        "1,2,inf",
        '1,2,"3',
        "r,l,t",
        HEADER,
        pytest.param("\0" * 3_000_000, id="hole"),
    ],
)
@pytest.mark.parametrize("at", [1, 2, 4])
def test_damaged_row_is_named_and_left_out(tmp_path, row, at):
    save(tmp_path, "\n".join([HEADER, *ROWS[:at], row, *ROWS[at:], ""]))
    place = rf"monitor\.csv, line {at + 2}:"
    with pytest.warns(UserWarning, match=place):
        assert episodes(logs.load_results(tmp_path)) == EPISODES
    with pytest.raises(logs.LoadMonitorResultsError, match=place):
        logs.load_results(tmp_path, strict=True)


@pytest.mark.slow
def test_damage_deep_in_a_large_file(tmp_path):
    names = "r,l,t" + "".join(f",x{i}" for i in range(60))
    rest = ",0" * 60 + "\n"
    rows = ["1,2,3" + rest] * 2**14  # The size of the pieces that pandas parses 63 columns in.
    for bad in ("7,8,9,10", "x,8,9"):
        save(tmp_path, "".join([f"{HEADER}\n{names}\n", *rows, bad + rest, rows[0]]))
        with pytest.raises(logs.LoadMonitorResultsError, match=f"line {2**14 + 3}:"):
            logs.load_results(tmp_path, strict=True)


def test_stray_quotes_do_not_swallow_rows(tmp_path):
    save(tmp_path, HEADER + '\nr,l,t,note\n1,1,1,"a\n2,2,2,b\n3,3,3,c"\n')
    with pytest.warns(UserWarning, match="line 3"):
        assert 2 in logs.load_results(tmp_path)["r"].tolist()


def test_a_file_cut_anywhere_gives_only_whole_episodes(tmp_path):
    for size in range(1, len(PLAIN)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            frame = logs.load_results(save(tmp_path, PLAIN[:size]))
        lines = PLAIN[:size].count("\n")
        assert episodes(frame) == EPISODES[: max(lines - 2, 0)]
        named = [f"line {lines + 1}:" in str(warning.message) for warning in caught]
        assert named == ([] if PLAIN[size - 1] == "\n" else [True])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BODY, "line 1: expected a header"),
        ("My run\n", "line 1: expected a header"),
        (BODY + PLAIN, "line 1: expected a header"),
        ("My run\n-1.5,10,0.25\n" + PLAIN, "line 1: expected a header"),
        (HEADER + "\n1,2,3\n", "line 2: expected the columns r, l, t"),
        (HEADER + "\nr,l,t,r\n", "repeated"),
        (HEADER + "\nr;l;t\n1,5;2;3\n1.5;2;4\n", "line 3: '1,5' .* '1.5' on line 4"),
        (HEADER + '\nr,l,t\n"1,234",5,0.5\n', "line 3.*thousands"),
        (HEADER + '\nr,l,t\n987,200,12\n"1,234",200,13\n', "line 4.*thousands"),
        (HEADER + "\nr;l;t\n1.234;200;12\n", "line 3.*thousands"),
        (b"PK\3\4rest", "workbook"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\n\x81", "workbook"),
        pytest.param(PLAIN + "1" * (2**20 + 1) + "\n", "line 6.*1048576 bytes", id="long"),
    ],
)
def test_unreadable_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(logs.LoadMonitorResultsError, match=cause):
        logs.load_results(save(tmp_path, content))


def test_lines_up_to_the_limit_are_read(tmp_path):
    row = "1,2,3," + "x" * (2**20 - 6) + "\n"
    assert len(logs.load_results(save(tmp_path, HEADER + "\nr,l,t,note\n" + row * 5))) == 5


def test_no_logs(tmp_path):
    for load in (logs.load_results, logs.load_runs):
        with pytest.raises(logs.LoadMonitorResultsError, match="No monitor logs"):
            load(tmp_path)
        with pytest.raises(logs.LoadMonitorResultsError, match="does not exist"):
            load(tmp_path / "missing")


def test_runs_are_folders_or_run_columns(tmp_path):
    save(tmp_path / "a", PLAIN, "0.monitor.csv")
    save(tmp_path / "a", PLAIN, "1.monitor.csv")
    save(tmp_path / "a" / "eval", PLAIN)
    for run in (0, 1):
        save(tmp_path / "b", f"{HEADER}\nr,l,t,run\n1,1,1,{run}\n", f"{run}.monitor.csv")
    save(tmp_path / "b", f"{HEADER}\nr,l,t\n", "2.monitor.csv")
    sizes = {name: len(frame) for name, frame in logs.load_runs(tmp_path).items()}
    assert sizes == {"a": 6, "b/0": 1, "b/1": 1, "b/2": 0}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.floats(-1e30, 1e30), st.integers(0, 10**9)), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, rows, delimiter, end, quoting):
    rows = [[r, length, i / 4] for i, (r, length) in enumerate(rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(
        [HEADER.split(","), "rlt", *rows]
    )
    frame = logs.load_results(save(tmp_path_factory.mktemp("log"), text.getvalue()), strict=True)
    np.testing.assert_allclose(episodes(frame), rows, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("progress.csv", "time/fps,train/loss\n10,\n20,0.5\n"),
        ("progress.csv", "time/fps;train/loss\r\n10;\r\n20;0,5\r\n"),
        ("progress.txt", "time/fps\ttrain/loss\n10\t\n20\t0.5\n"),
        ("progress.json", '{"time/fps": 10}\n{"time/fps": 20, "train/loss": 0.5}\n'),
    ],
)
def test_progress_tables(tmp_path, name, content):
    expected = pd.DataFrame({"time/fps": [10, 20], "train/loss": [math.nan, 0.5]})
    pd.testing.assert_frame_equal(logs.load_progress(save(tmp_path, content, name)), expected)
    save(tmp_path, content + "3", name)
    with pytest.warns(UserWarning, match="no line end"):
        pd.testing.assert_frame_equal(logs.load_progress(tmp_path / name), expected)
    with pytest.raises(ValueError, match="no line end"):
        logs.load_progress(tmp_path, strict=True)


@pytest.mark.parametrize("cell", ["#DIV/0!", "(2.5)", '"1,000"'])
def test_a_column_of_numbers_does_not_become_text_silently(tmp_path, cell):
    save(tmp_path, f"step,loss\n1,0.5\n\n2,{cell}\n", "progress.csv")
    with pytest.warns(UserWarning, match="line 4.*'loss' is read as text"):
        assert logs.load_progress(tmp_path)["loss"].tolist() == ["0.5", cell.strip('"')]


def test_missing_progress(tmp_path):
    with pytest.raises(FileNotFoundError, match="No progress table"):
        logs.load_progress(tmp_path)


def test_a_name_full_of_pipes_is_not_taken_for_delimiters(tmp_path):
    with logs.Logger(tmp_path, outputs=["csv"]) as logger:
        logger.log({"|grad|": 1.5}, 1)
    assert logs.load_progress(tmp_path).to_dict("list") == {"step": [1], "|grad|": [1.5]}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_above_a_progress_table_is_blamed(tmp_path, delimiter):
    save(tmp_path, "My run\n\nstep,loss\n1,0.5\n".replace(",", delimiter), "progress.csv")
    with pytest.raises(ValueError, match="line 1: expected column names, found 'My run'"):
        logs.load_progress(tmp_path)


def test_runs_keep_their_prefix_and_number_even_when_empty(tmp_path):
    for name, rows in [("a.2", "1,1,1,2\n"), ("a.10", ""), ("b.2", "5,1,1,2\n6,1,2,2\n")]:
        table = "r,l,t,run\n" + rows if rows else "r,l,t\n"
        (tmp_path / f"{name}.monitor.csv").write_text(f"{HEADER}\n{table}")
    runs = [(name, frame["r"].tolist()) for name, frame in logs.load_runs(tmp_path).items()]
    assert runs == [("a.2", [1]), ("a.10", []), ("b.2", [5, 6])]


@pytest.mark.parametrize(
    ("files", "runs"),
    [
        (["train.monitor.csv", "eval.monitor.csv"], {"eval": [1], "train": [0]}),
        (["monitor.csv", "eval_monitor.csv"], {".": [0], "eval": [1]}),
        (["lr0.1.monitor.csv", "lr0.2.monitor.csv"], {"lr0.1": [0], "lr0.2": [1]}),
        (["0.monitor.csv", "1.monitor.csv", "eval.monitor.csv"], {".": [0, 1], "eval": [2]}),
        (["0.0.monitor.csv", "0.1.monitor.csv"], {".": [0, 1]}),
        (["ppo.monitor.csv"], {".": [0]}),
        (["monitor0.csv", "monitor1.csv", "monitor_old.csv"], {".": [0, 1]}),
        (["a/monitor_0.csv", "b/monitor.csv"], {"a": [0], "b": [1]}),
        (["monitor0.csv", "monitor.csv"], {".": [1]}),
        (["monitor0.csv", "a/monitor.csv"], {"a": [1]}),
    ],
)
def test_file_names_tell_runs_from_workers(tmp_path, files, runs):
    for i, path in enumerate(tmp_path / file for file in files):
        save(path.parent, f"{HEADER}\nr,l,t\n{i},1,{i}\n", path.name)
    assert {name: frame["r"].tolist() for name, frame in logs.load_runs(tmp_path).items()} == runs


def test_prefixes_keep_equal_run_numbers_apart(tmp_path):
    for r, prefix in enumerate("ab"):
        save(tmp_path, f"{HEADER}\nr,l,t,run\n{r},1,1,0\n", f"{prefix}.monitor.csv")
    runs = {name: frame["r"].tolist() for name, frame in logs.load_runs(tmp_path).items()}
    assert runs == {"a.0": [0], "b.0": [1]}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_log_whose_clock_restarts_keeps_its_order(tmp_path, workers):
    for worker in range(workers):
        times = enumerate([1, 2, 3, 0.5, 1.5])
        rows = "".join(f"{i * workers + worker},1,{t + worker / 8}\n" for i, t in times)
        save(tmp_path, f"{HEADER}\nr,l,t\n{rows}", f"{worker}.monitor.csv")
    for load in (logs.load_results, lambda folder: logs.load_runs(folder)["."]):
        with pytest.warns(UserWarning, match=r"monitor\.csv: t falls at episode 4"):
            frame = load(tmp_path)
        assert frame["r"].tolist() == list(range(5 * workers))
        assert frame["t"].tolist()[::workers] == [1, 2, 3, 0.5, 1.5]


def test_a_clock_that_is_set_back_a_little_does_not_scramble_the_workers(tmp_path):
    for worker, times in enumerate([(1, 0.999, 3, 5), (2, 4, 6, 7)]):
        rows = "".join(f"0,1,{t}\n" for t in times)
        save(tmp_path, f"{HEADER}\nr,l,t\n{rows}", f"{worker}.monitor.csv")
    with pytest.warns(UserWarning, match="t falls at episode 2"):
        assert logs.load_results(tmp_path)["t"].tolist() == [1, 0.999, 2, 3, 4, 5, 6, 7]


def test_another_programs_numbered_file_is_no_run(tmp_path):
    save(tmp_path / "a", PLAIN, "monitor.csv")
    save(tmp_path / "system", "gpu,temp\n1,2\n", "monitor1.csv")
    assert list(logs.load_runs(tmp_path)) == ["a"]


@pytest.mark.parametrize("cells", [["0.0 min"], ["5 ms", "7 ms"], ["$1", "$2"], ["1%", "2.5%"]])
def test_numbers_with_units_are_pointed_out(tmp_path, cells):
    save(tmp_path, "step,x\n" + "".join(f"1,{cell}\n" for cell in cells), "progress.csv")
    with pytest.warns(UserWarning, match="line 2.*'x' is read as text"):
        assert logs.load_progress(tmp_path)["x"].tolist() == cells


@pytest.mark.parametrize("cells", [["1E-05", "n/a"], ['"0,5"', '"1,25"']])
def test_other_spellings_of_numbers_do_not_become_text_silently(tmp_path, cells):
    save(tmp_path, "step,x\n" + "".join(f"1,{cell}\n" for cell in cells), "progress.csv")
    with pytest.warns(UserWarning, match="'x' is read as text"):
        assert logs.load_progress(tmp_path)["x"].tolist() == [cell.strip('"') for cell in cells]


def test_labels_with_digits_draw_no_warning(tmp_path):
    rows = [{"step": i, "model": f"{i}B", "day": f"2024-01-0{i}", "v": f"1.2.{i}"} for i in (1, 2)]
    save(tmp_path, pd.DataFrame(rows).to_csv(index=False), "progress.csv")
    assert logs.load_progress(tmp_path).to_dict("records") == rows


@pytest.mark.parametrize("encoding", UNICODE)
def test_an_empty_file_with_a_bom_is_an_empty_table(tmp_path, encoding):
    save(tmp_path, encoded("", encoding), "progress.csv")
    assert logs.load_progress(tmp_path, strict=True).empty


def test_a_stray_byte_after_a_bom_is_refused(tmp_path):
    save(tmp_path, b"\xef\xbb\xbfstep,n\n1,a\n2,caf\xe9\n", "progress.csv")
    with pytest.raises(ValueError, match=r"line 1: .*BOM; save it as UTF-8"):
        logs.load_progress(tmp_path)


@pytest.mark.parametrize(
    ("load", "name", "content"),
    [
        (logs.load_results, "monitor.csv", PLAIN + "1,2"),
        (logs.load_results, "monitor.csv", PLAIN + "1,2,0.5\n"),
        (logs.load_results, "monitor.csv", HEADER + "\nr,l,t,x\n1,2,3,5 ms\n"),
        (logs.load_progress, "progress.csv", "step\n1\n2"),
        (logs.load_progress, "progress.csv", "step,x\n1,5 ms\n"),
    ],
)
def test_warnings_point_at_the_call(tmp_path, load, name, content):
    with pytest.warns(UserWarning) as caught:
        load(save(tmp_path, content, name))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_long_cell_leaves_the_csv_modules_limit_alone(tmp_path):
    limit = csv.field_size_limit()
    save(tmp_path, f'step,note\n1,"{"x" * (limit + 1)}"\n', "progress.csv")
    assert len(logs.load_progress(tmp_path)["note"][0]) == limit + 1
    assert csv.field_size_limit() == limit
