import numpy as np
import pytest
from scipy import stats

from rollyard.reports import statistics, wording
from rollyard.reports.comparison import compare_scores, estimate

SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "flat": lambda rng, size: rng.uniform(size=size),
    "skewed": lambda rng, size: -rng.lognormal(size=size),
    "heavy tails": lambda rng, size: rng.standard_t(2, size),
    "a ceiling": lambda rng, size: np.minimum(rng.normal(size=size), 0.3),
    "half the seeds fail": lambda rng, size: rng.normal(rng.random(size) < 0.5, 0.05),
    "three in ten fail": lambda rng, size: rng.normal(rng.random(size) < 0.7, 0.05),
}


def by_seed(scores, first=0):
    return dict(enumerate(map(float, scores), first))


def test_worked_values():
    scores = np.array([1.0, 2, 3, 4, 5, 6, 7, 100])
    assert statistics.iqm(scores) == 4.5
    assert statistics.iqm(np.array([1.0, 2, 9])) == 4
    # Winsorized 3 3 3 4 5 6 6 6: squares of 14, over 4 x 3, with t(3) = 3.1824.
    even = np.arange(1.0, 9)
    margin = 3.182446 * (14 / 12) ** 0.5
    assert statistics.lead_interval(even, np.zeros(8), paired=True) == pytest.approx(
        (4.5 - margin, 4.5 + margin)
    )
    assert statistics.iqm_interval(even) == (1, 8)  # the sign test's is a little wider
    # Student's, with a deviation of 1 and t(2) = 4.3027.
    assert statistics.iqm_interval(np.array([1.0, 2, 3])) == pytest.approx((-0.4841, 4.4841), 1e-3)
    # Of nine pairs, six are won and two are tied.
    first, second = np.array([2.0, 3, 4]), np.array([1.0, 2, 3])
    assert statistics.probability_of_improvement(first, second) == pytest.approx(7 / 9)


@pytest.mark.parametrize("sizes", [(5, 5), (6, 11), (20, 8)])
def test_scipy_agrees(sizes):
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 3, sizes[0]), rng.normal(0, 1, sizes[1])
    assert statistics.iqm(first) == pytest.approx(stats.trim_mean(first, 0.25))
    yuen = stats.ttest_ind(first, second, equal_var=False, trim=0.25).confidence_interval()
    assert statistics.lead_interval(first, second, paired=False) == pytest.approx(tuple(yuen))
    wins = stats.mannwhitneyu(first, second).statistic / np.prod(sizes)
    assert statistics.probability_of_improvement(first, second) == pytest.approx(wins)


@pytest.mark.parametrize("seeds", [5, 8, 10, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers_the_true_iqm(shape, seeds):
    rng = np.random.default_rng(seeds)
    truth = statistics.iqm(SHAPES[shape](rng, 400_000))
    ends = np.array([statistics.iqm_interval(row) for row in SHAPES[shape](rng, (1000, seeds))])
    covered = np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1]))
    # No method can do better where, one time in six, all five seeds are of the same kind.
    least = 0.84 if (shape, seeds) == ("three in ten fail", 5) else 0.93
    assert covered >= least


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("seeds", [5, 10])
def test_equal_settings_are_called_better_at_most_one_time_in_forty(seeds, paired):
    rng = np.random.default_rng(seeds)
    claims = [
        compare_scores(by_seed(first), by_seed(second, 0 if paired else 100)).verdict == "better"
        for draw in SHAPES.values()
        for first, second in draw(rng, (400, 2, seeds))
    ]
    assert 0.008 < np.mean(claims) <= 0.025


def test_a_real_lead_is_found_through_shared_luck_and_one_disaster():
    rng = np.random.default_rng(0)
    luck = rng.normal(0, 30, 10)
    best, baseline = luck + rng.normal(5, 1, 10), luck + rng.normal(0, 1, 10)
    best[luck.argmin()] = -1e6
    assert compare_scores(by_seed(best), by_seed(baseline)).verdict == "better"
    assert compare_scores(by_seed(baseline), by_seed(best)).verdict == "worse"
    assert compare_scores(by_seed(best), by_seed(baseline, 100)).verdict == "unclear"


@pytest.mark.parametrize("seeds", [1, 2, 3, 4])
def test_below_five_seeds_there_is_no_verdict(seeds):
    comparison = compare_scores(by_seed(np.arange(seeds) + 1000), by_seed(np.arange(seeds)))
    assert (comparison.verdict, comparison.lead) == (None, 1000)
    assert wording.sweep_verdict(comparison).startswith("No verdict")


def test_rounding_is_no_improvement():
    assert compare_scores(by_seed([0.1 + 0.2] * 5), by_seed([0.3] * 5)).verdict == "unclear"


def test_a_failed_seed_counts_as_the_worst_and_is_named_in_the_verdict():
    comparison = compare_scores({0: 10, 1: 10, 2: 10, 3: 10, 4: None}, by_seed([1] * 5))
    assert (comparison.best.iqm, comparison.probability_of_improvement) == (10, 0.8)
    assert wording.sweep_verdict(comparison).endswith("chosen settings failed on 1 of 5 new seeds.")


def test_too_many_failures_leave_no_score_and_the_start_is_kept():
    flaky = {0: 500, 1: 500, 2: 500, 3: None, 4: None}
    assert (estimate(flaky).iqm, estimate(flaky).ci95, estimate({0: None}).iqm) == (None,) * 3
    comparison = compare_scores(flaky, by_seed([1] * 5))
    assert (comparison.verdict, comparison.favors_baseline) == (None, True)
    assert wording.sweep_verdict(comparison).startswith("Tuning did not help")
    assert wording.sweep_verdict(compare_scores(by_seed([1] * 5), flaky)).startswith("No verdict")
