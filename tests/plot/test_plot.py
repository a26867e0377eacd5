import io

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from matplotlib.figure import Figure

from jaxroll import Transition, logs, monitor, plot


def curve(source, **options):
    ax = Figure().subplots()
    assert plot.learning_curve(source, ax=ax, **options) is ax
    return ax


def test_each_seed_counts_once_however_many_episodes_it_has():
    many = pd.DataFrame({"r": np.zeros(100), "l": 1})
    few = pd.DataFrame({"r": np.full(4, 10.0), "l": 25})
    assert set(curve([many, few], bins=10).lines[0].get_ydata()) == {5}


@pytest.mark.parametrize(
    ("estimator", "oracle"),
    [("mean", np.mean), ("iqm", lambda x, axis=0: scipy.stats.trim_mean(x, 0.25, axis=axis))],
)
def test_estimate_and_band_match_scipy(estimator, oracle):
    rng = np.random.default_rng(1)
    values = rng.exponential(size=21)
    frame = pd.DataFrame({"r": values, "l": 1, "run": range(21)})
    ax = curve(frame, estimator=estimator, confidence=0.9)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [oracle(values)])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    expected = scipy.stats.bootstrap(
        [values], oracle, confidence_level=0.9, method="percentile", rng=rng
    ).confidence_interval
    np.testing.assert_allclose([band.min(), band.max()], expected, rtol=0.05)


@pytest.mark.parametrize(
    ("x", "extra", "expected"),
    [
        ("steps", {}, [10, 30]),
        ("steps", {"step": [40, 64]}, [40, 64]),
        ("episodes", {}, [1, 2]),
        ("time", {}, [0.5, 4]),
    ],
)
def test_x_axes(x, extra, expected):
    frame = pd.DataFrame({"r": [1.0, 2.0], "l": [10, 20], "t": [0.5, 4], **extra})
    assert curve(frame, x=x).lines[0].get_xdata().tolist() == expected


def test_curve_ends_with_the_shortest_run():
    runs = [pd.DataFrame({"r": np.arange(n) + 1.0, "l": 1}) for n in (10, 100)]
    xs, ys = curve(runs, bins=5).lines[0].get_data()
    assert xs.tolist() == ys.tolist() == [1.5, 3.5, 5.5, 7.5, 9.5]


def test_records_and_their_logs_give_one_curve(tmp_path):
    def episodes(reward):
        step = Transition(0.0, 0, reward, True, False, 0.0)
        return monitor.recent(monitor.add(monitor.init(capacity=4), step))

    records = jax.vmap(episodes)(np.array([1, 4], np.float32))
    with logs.MonitorWriter(tmp_path, num_runs=2) as writer:
        writer.write(records)
    for ax in (curve(records, run_axis=0), curve(tmp_path)):
        assert ax.lines[0].get_xydata().tolist() == [[1, 2.5]]


def test_labels_are_not_typeset_or_hidden():
    ax = curve(pd.DataFrame({"r": [1.0], "l": 1}), label=r"_cost $\oops$")
    ax.figure.savefig(io.BytesIO())
    assert "_cost" in ax.get_legend().get_texts()[0].get_text()


def test_bad_input():
    frame = pd.DataFrame({"r": [1.0, np.inf], "l": 1, "note": "text"})
    with pytest.warns(UserWarning, match="1 episode"):
        assert curve(frame).lines[0].get_ydata().tolist() == [1]
    for source, options, message in [
        (frame, {"x": "time"}, "no column 't'"),
        (frame, {"y": "note"}, "text"),
        (frame, {"estimator": "median"}, "estimator"),
        (frame[:0], {}, "no finished episode"),
    ]:
        with pytest.raises(ValueError, match=message):
            curve(source, **options)


def test_rollout_marks_each_ending_once():
    terminated = np.array([[0, 1], [1, 0], [0, 1]], bool)
    truncated = np.array([[1, 0], [1, 0], [0, 0]], bool)
    mask = np.array([[1, 1], [1, 1], [1, 0]], bool)
    steps = Transition(None, None, np.ones((3, 2, 4)), terminated, truncated, None)
    ax = plot.rollout(steps, mask=mask, ax=Figure().subplots())
    marks = {points.get_label(): points.get_offsets().tolist() for points in ax.collections}
    assert marks == {"terminated": [[0, 1], [1, 0]], "truncated": [[0, 0]]}
    assert ax.images[0].get_array().tolist() == [[4, 4, 4], [4, 4, None]]
    with pytest.raises(ValueError, match="mask"):
        plot.rollout(steps, mask=mask.T)
