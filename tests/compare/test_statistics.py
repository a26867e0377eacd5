"""`compare` against plain NumPy."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroll import compare
from jaxroll.compare import _statistics

FIGURES = ["value", "low", "high"]


def frame(**methods):
    """Each method is a list of tasks, and each task a list of scores."""
    rows = [
        (method, f"T{task}", run, score)
        for method, tasks in methods.items()
        for task, scores in enumerate(tasks)
        for run, score in enumerate(scores)
    ]
    return pd.DataFrame(rows, columns=["method", "task", "run", "score"])


def four(tasks):
    counts = list(map(len, tasks))
    if len(set(counts)) > 1:  # Repeats make the tasks equal, and the quarters whole.
        tasks = [np.repeat(x, 4 * math.lcm(*counts) // len(x)) for x in tasks]
    runs, means = np.sort(np.ravel(tasks)), np.mean(tasks, 1)
    middle = runs[len(runs) // 4 : len(runs) - len(runs) // 4]
    return [middle.mean(), means.mean(), np.median(means), 1 - np.minimum(runs, 1).mean()]


def wins(a, b):
    pairs = zip(a, b, strict=True)
    return np.mean([np.mean(np.sign(np.subtract.outer(x, y)) + 1) / 2 for x, y in pairs])


def resampled(tasks, rng):
    return [x[rng.integers(len(x), size=len(x))] for x in tasks]


SEEDS = st.lists(st.integers(-4, 8).map(lambda x: x / 4), min_size=2, max_size=5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(SEEDS, SEEDS), min_size=1, max_size=4))
def test_values_are_numpys_in_any_order_of_rows(tasks):
    a, b = zip(*tasks, strict=True)
    scores = frame(a=a, b=b)
    bounds = {f"T{i}": (-i, 2**i) for i in range(len(a))}
    result = compare.aggregate(scores, normalize=bounds)
    assert list(result) == ["method", "statistic", *FIGURES]
    assert result["statistic"].tolist() == ["iqm", "mean", "median", "optimality_gap"] * 2
    scaled = [[(np.array(x) + i) / (2**i + i) for i, x in enumerate(own)] for own in (a, b)]
    np.testing.assert_allclose(result["value"], four(scaled[0]) + four(scaled[1]), atol=1e-12)
    chance = compare.improvement(scores, "a", "b")
    assert chance[0] == pytest.approx(wins(a, b))

    shuffled = scores.sample(frac=1, random_state=0).drop(columns="run")
    shuffled = shuffled.astype({"method": "category"}).set_axis([0] * len(scores))
    assert compare.aggregate(shuffled, normalize=bounds).equals(result)
    assert compare.improvement(shuffled, "a", "b") == chance


@pytest.mark.parametrize("counts", [(6, 6, 6), (5, 6, 10)])
def test_intervals_are_those_of_a_stratified_bootstrap(counts):
    rng = np.random.default_rng(0)
    a, b = ([rng.normal(i / 2, 0.3, n) for i, n in enumerate(counts)] for _ in "ab")
    thresholds = np.sort([a[0][0], 0.5, a[2][0]])

    def everything(a, b):
        return [*four(a), wins(a, b), *np.mean([(x[:, None] > thresholds).mean(0) for x in a], 0)]

    draws = [everything(resampled(a, rng), resampled(b, rng)) for _ in range(1500)]
    expected = np.c_[everything(a, b), np.quantile(draws, [0.025, 0.975], axis=0).T]
    ours = compare.aggregate(frame(a=a))[FIGURES]
    np.testing.assert_allclose(ours, expected[:4], atol=0.015)
    chance = compare.improvement(frame(a=a, b=b), "a", "b")
    np.testing.assert_allclose(chance, expected[4], atol=0.02)
    shares = _statistics.profile(a, thresholds).T
    np.testing.assert_allclose(shares[:, 0], expected[5:, 0])
    np.testing.assert_allclose(shares, expected[5:], atol=0.07)  # A run is up to 1/15.


def test_intervals_cover_the_truth(monkeypatch):
    monkeypatch.setattr(_statistics, "_RESAMPLES", 400)
    rng = np.random.default_rng(0)
    levels = np.array([[0.2], [0.6], [1.1]])
    truth = four(rng.normal(levels, 0.2, (3, 200_000)))
    trials = {f"m{i}": rng.normal(levels, 0.2, (3, 20)) for i in range(200)}
    result = compare.aggregate(frame(**trials))
    low, high = result[["low", "high"]].to_numpy().T.reshape(2, -1, 4)
    coverage = np.mean((low <= truth) & (truth <= high), 0)
    assert ((coverage > 0.89) & (coverage < 0.985)).all()
    pairs = (rng.normal(levels, 0.2, (2, 3, 20)) for _ in range(200))
    ends = np.array([_statistics.chance_to_beat(a + 0.1, b)[1:] for a, b in pairs])
    chance = (1 + math.erf(0.1 / 0.4)) / 2
    assert 0.89 < np.mean((ends[:, 0] <= chance) & (chance <= ends[:, 1])) < 0.985


def test_one_seed_gives_no_interval():
    scores = frame(a=[[0.1, 0.3], [0.8]], b=[[0.2, 0.4], [0.5, 0.6]])
    with pytest.warns(UserWarning, match="no interval: a on T1"):
        result = compare.aggregate(scores)
    assert result[FIGURES].isna().to_numpy().tolist() == [[0, 1, 1]] * 4 + [[0, 0, 0]] * 4
    with pytest.warns(UserWarning, match="no interval: a on T1"):
        np.testing.assert_equal(compare.improvement(scores, "a", "b"), (0.625, np.nan, np.nan))


def test_a_diverged_run_counts_against_its_method():
    scores = frame(a=[[8, np.nan], [-5, np.nan]], b=[[1, 2], [-9, np.nan]])
    with pytest.warns(UserWarning, match=r"Diverged.*a on T0 \(1\); a on T1 \(1\)"):
        result = compare.aggregate(scores, normalize={"T0": (0, 10), "T1": (0, 10)})
    np.testing.assert_allclose(result["value"][:4], four([[0.8, 0], [-0.5, -0.5]]))
    with pytest.warns(UserWarning, match="ranked last"):
        chance, *_ = compare.improvement(scores, "a", "b")
    assert chance == wins([[8, -99], [-5, -99]], [[1, 2], [-9, -99]])


def test_raw_scores_of_one_scale_have_no_optimality_gap():
    tasks = [[300, 500], [150, 170]]
    result = compare.aggregate(frame(a=tasks))
    np.testing.assert_allclose(result["value"], [*four(tasks)[:3], np.nan])


def test_improvement_looks_only_at_its_two_methods():
    scores = frame(a=[[1, 2], [900, 901]], b=[[0, 3], [0, 1]], c=[[np.inf]])
    assert compare.improvement(scores, "a", "b")[0] == 0.75
    with pytest.raises(ValueError, match="no run of c on T1"):
        compare.improvement(scores.replace(np.inf, 0), "a", "c")
    with pytest.raises(ValueError, match="no method 'd', only a; b; c"):
        compare.improvement(scores, "a", "d")


GOOD = frame(a=[[0, 1], [0, 1]])


@pytest.mark.parametrize(
    ("scores", "normalize", "message"),
    [
        (frame(a=[[0, 1], [0, 1]], b=[[0, 1]]), None, "no run of b on T1"),
        (frame(a=[[0, 1], [400, 500]]), None, "T0 has 0 to 1, and T1 has 400 to 500"),
        (frame(a=[[-500, -90], [20, 500]]), None, "different scales: T0"),
        (frame(a=[[0, np.nan]]), None, r"diverged.*a on T0 \(1\)"),
        (frame(a=[[0, np.inf]]), None, r"infinite: a on T0 \(1\)"),
        (frame(a=[[0, "high"]]), None, "must be numbers"),
        (pd.concat([GOOD, GOOD[:1]]), None, r"several rows: a on T0 \(0\)"),
        (GOOD.assign(task=["A", "A", None, "B"]), None, "no task: 2"),
        (GOOD.drop(columns="task"), None, "with the columns"),
        (GOOD[:0], None, "0 row"),
        (GOOD.to_dict(), None, "must be a DataFrame"),
        (GOOD, {"T0": (0, 1)}, r"no \(low, high\) for T1"),
        (GOOD, {"T0": (0, 1), "T1": (2, 2)}, "T1, with low below high"),
        (GOOD, {"T0": (0, np.nan), "T1": (0, 1)}, "finite numbers for T0"),
        (GOOD, {"T0": 1, "T1": (0, 1)}, "two finite numbers for T0"),
        (GOOD, (0, 1), "must map each task"),
    ],
)
def test_what_cannot_be_aggregated_is_refused_by_name(scores, normalize, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare.aggregate(scores, normalize=normalize)
