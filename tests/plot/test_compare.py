"""The figure and the tables of `jaxroll compare`."""

import html
import re
import shutil
import subprocess

import markdown
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

from jaxroll import compare, logs, plot
from jaxroll._cli import main
from jaxroll.compare import _tables
from jaxroll.logs._read import _bounds
from tests.plot.test_groups import describe, write

METHODS = [r"_a_ 5% & $\frac{$ \ | *b* <i>~^#", "[1](x) λé\nb--c `d`"]
TASKS = ["*A", "[B]_$x$"]
BOUNDS = {TASKS[0]: (0, 10), TASKS[1]: (0, 1000)}
SCORES = [[[1, 2, 6], [100, 200, 300]], [[4, 5, 9], [150, 500, 700]]]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for (m, t, seed), score in np.ndenumerate(SCORES):
        write(root / METHODS[m] / "xy"[t] / f"seed{seed}", float(score), task=TASKS[t])
    return [root / name for name in METHODS]


@pytest.fixture(scope="module")
def written(paths, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    rows = [f"{task},{low},{high}" for task, (low, high) in BOUNDS.items()]
    (out / "bounds.csv").write_text("\n".join(["task,low,high", *rows]))
    options = ["--normalize", out / "bounds.csv", "-o", out / "figure.svg"]
    assert main(["compare", *map(str, paths + options)]) == 0
    return out


@pytest.mark.parametrize(
    ("scores", "span"),
    [
        ([0, 0.96, 0.97, 0.98, 0.99], (0, 0.99)),  # A run that failed is no outlier.
        ([-3, -2, 0.97, 0.98, 0.99], (-3, 0.99)),  # Nor are many of one method's runs.
        ([0, 1, 2, 3, 400], (0, 3 + 5 * 2)),
    ],
)
def test_the_profile_leaves_out_only_a_few_far_scores(tmp_path, scores, span):
    for seed, score in enumerate(scores):
        write(tmp_path / "a" / f"seed{seed}", float(score), task="A")
        write(tmp_path / "b" / f"seed{seed}", 0.97 + seed / 1000, task="A")
    profile = plot.compare(tmp_path / "a", tmp_path / "b", normalize={"A": (0, 1)}).axes[-2]
    assert profile.get_xlim() == pytest.approx(span + 0.03 * np.ptp(span) * np.array([-1, 1]))


def test_the_figure_shows_the_statistics_in_one_colour_for_each_method(paths):
    figure = plot.compare(*paths, normalize=BOUNDS)
    *tasks, iqm, mean, median, gap, profile, chance = figure.axes
    assert [ax.get_title() for ax in tasks] == TASKS
    levels = [[line.get_ydata()[-1] for line in ax.lines] for ax in tasks]
    np.testing.assert_allclose(levels, np.mean(SCORES, 2).T)
    scores = logs.load_scores(*paths)
    expected = compare.aggregate(scores, normalize=BOUNDS).set_index(["statistic", "method"])
    names = expected.index.unique("statistic")
    panels = {
        ax: expected.loc[x].loc[METHODS] for ax, x in zip(figure.axes[2:6], names, strict=True)
    }
    for ax, figures in (panels | {chance: [compare.improvement(scores, *METHODS)]}).items():
        bars, dots = ax.collections
        drawn = np.c_[dots.get_offsets()[:, 0], np.array(bars.get_segments())[..., 0]]
        np.testing.assert_allclose(drawn, figures)
    x, shares = profile.lines[0].get_data()
    np.testing.assert_allclose(shares, (np.c_[[1, 2, 6, 1, 2, 3]] / 10 > x).mean(0), atol=1e-12)
    assert len(profile.collections) == 2

    [legend] = figure.legends
    groups = [legend.get_lines(), profile.lines, *(ax.lines for ax in tasks)]
    colors = [[x.get_color() for x in lines] for lines in groups]
    colors += [ax.collections[1].get_facecolor() for ax in (iqm, mean, median, gap)]
    [(first, second)] = {tuple(map(to_hex, own)) for own in colors}
    assert first != second
    assert [x.get_text() for x in legend.get_texts()] == [x.replace("\n", " ") for x in METHODS]
    assert figure._repr_png_().startswith(b"\x89PNG")
    for text in figure.findobj(Text):
        assert not ("$" in text.get_text() and text.get_parse_math())


def test_the_markdown_renders_to_the_labels_and_the_numbers(written):
    page = markdown.markdown((written / "figure.md").read_text("utf-8"), extensions=["tables"])
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    rows = [re.findall(r"<t[hd]\b.*?>(.*)</t", x) for x in page.split("<tr>")[1:]]
    rows = [list(map(html.unescape, row)) for row in rows]
    a, b = (x.replace("\n", " ") for x in METHODS)
    assert rows[:3] == [
        ["Task", a, b, "Low", "High"],
        [TASKS[0], "3.00 ± 2.65 (3)", "6.00 ± 2.65 (3)", "0", "10"],
        [TASKS[1], "200 ± 100 (3)", "450 ± 278 (3)", "0", "1000"],
    ]
    assert [x.split(" (")[0] for x in rows[4]] == [a, "0.200", "0.250", "0.250", "0.750"]
    assert rows[-1][0] == f"{a} over {b}"
    assert rows[-1][1].startswith("0.22 (")


def test_the_latex_has_the_labels_as_text(written):
    lines = (written / "figure.tex").read_text("utf-8").splitlines()
    assert r"{*}A & 3.00 $\pm$ 2.65 (3) & 6.00 $\pm$ 2.65 (3) & 0 & 10 \\" in lines
    for start in [
        r"{[}B]\_\$x\$ & ",
        r"{[}1](x) $\lambda$é b-{}-c \textasciigrave{}d\textasciigrave{} & 0.525 (",
        r"\_a\_ 5\% \& \$\textbackslash{}frac\{\$ \textbackslash{} \textbar{} {*}b{*} "
        r"\textless{}i\textgreater{}\textasciitilde{}\textasciicircum{}\# & 0.200 (",
    ]:
        assert any(line.startswith(start) for line in lines)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(written):
    every = _tables._latex_cell("".join([*map(chr, range(128)), *_tables._LATEX]))
    text = rf"\documentclass{{article}}\begin{{document}}\input{{figure}}{every}\end{{document}}"
    (written / "paper.tex").write_text(text, "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    assert subprocess.run(command, cwd=written, capture_output=True).returncode == 0


def test_without_normalize_the_runs_give_the_scale(tmp_path, monkeypatch, capsys):
    for seed, end in enumerate([20.0, 40.0, 99.0]):
        write(tmp_path / f"m/A/{seed}", np.repeat([0, end], [20, 100]), rows=120, task="A")
        write(tmp_path / f"m/B/{seed}", -900.0, task="B")
    describe(tmp_path / "m/A/2", task="A", diverged=[None])
    monkeypatch.chdir(tmp_path)
    assert main(["compare", "m"]) == 0
    text = (tmp_path / "comparison.md").read_text("utf-8")
    assert "| A | 30.0 ± 14.1 (2, and 1 diverged) | 0 | 40 |" in text
    assert re.search(r"\| m \|.*?\| 0.250 ", text)  # the mean of 0.5, 1 and four zeros
    for said in text, capsys.readouterr().err:
        assert "lowest score at the start" in said
        assert re.search(r"Diverged.*m on A \(m/A/2\)", said)


def test_many_methods_of_one_seed_on_one_task(tmp_path):
    folders = [write(tmp_path / f"m{i}", 10.0 + i) for i in range(11)]
    with pytest.warns(UserWarning, match="One seed"):
        figure = plot.compare(*folders, y="score")
    assert len({to_hex(line.get_color()) for line in figure.axes[0].lines}) == 11
    assert [x.get_text() for x in figure.axes[-1].texts] == [f"m{i}" for i in range(1, 11)]
    assert "no optimality gap" in figure.texts[0].get_text()


def test_only_its_own_tables_are_overwritten(tmp_path, capsys):
    command = ["compare", str(write(tmp_path / "a", 1.0)), "-o", str(tmp_path / "paper.pdf")]
    (tmp_path / "paper.tex").write_text("mine")
    assert main(command) == 1
    assert "paper.tex is not a table" in capsys.readouterr().err
    assert [x.read_text() for x in tmp_path.glob("paper.*")] == ["mine"]
    (tmp_path / "paper.tex").write_text(f"% {_tables.MARK}")
    assert main(command) == 0
    assert "tabular" in (tmp_path / "paper.tex").read_text()


@pytest.mark.parametrize(
    "data",
    [
        "task,low,high\nQbért,-20.7,1e3".encode(),
        "High;Low;Task\r\n1000;-20,7;Qbért".encode("cp1252"),
        "task\tlow\thigh\tnote\n\n Qbért\t-20.7\t1000\t\n".encode("utf-16"),
    ],
)
def test_bounds_as_people_save_them(tmp_path, data):
    (tmp_path / "b.csv").write_bytes(data)
    assert _bounds.read(tmp_path / "b.csv") == {"Qbért": (-20.7, 1000)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task,low,high\nA,0,1\nA,0,2", "several rows for A"),
        ("task,low,high\nA,0,1\nB,0,n/a", "line 3: high is 'n/a'"),
        ("task,low,high\nA,0,1\n,0,2", "no task"),
        ("game,low,high\nA,0,1", "needs the columns"),
        ("task,random,human\nA,0,1", "expected the columns low, high"),
        ("", "needs the columns"),
    ],
)
def test_bounds_that_are_refused(tmp_path, text, message):
    (tmp_path / "b.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        _bounds.read(tmp_path / "b.csv")
