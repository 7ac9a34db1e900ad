import numpy as np
import pytest
from scipy import stats

from orchestrator.analysis import seeds
from orchestrator.analysis.bands import band_of


@pytest.mark.parametrize("sizes", [(2, 2), (3, 5), (9, 4)])
def test_the_figures_equal_scipys(sizes):
    random = np.random.default_rng(sum(sizes))
    a, b = (np.round(random.normal(0, spread, size), 1).tolist() for spread, size in zip((1, 3), sizes, strict=True))
    expected = stats.ttest_1samp(a, 0).confidence_interval()
    assert seeds.spread_of(a) == pytest.approx((np.mean(a), np.std(a, ddof=1), *expected))
    test = stats.ttest_ind(a, b, equal_var=False)
    assert seeds.welch(a, b)[1:] == pytest.approx((*test.confidence_interval(), test.pvalue, test.statistic, test.df))
    assert seeds.interquartile_mean(a) == pytest.approx(stats.trim_mean(a, 0.25))
    assert seeds.chance_of_beating(a, b) == pytest.approx(stats.mannwhitneyu(a, b).statistic / np.prod(sizes))


def test_one_seed_has_no_interval_and_no_test():
    assert seeds.spread_of([0.5]) == (0.5, None, None, None)
    assert seeds.welch([1.0], [1.0, 2.0]) is seeds.is_tied([1.0, 2.0], [1.0], 2) is None


def test_seeds_that_all_reach_the_ceiling_are_tied():
    assert seeds.is_tied([500.0] * 3, [500.0] * 3, 2)
    assert not seeds.is_tied([500.0] * 3, [9.0] * 3, 2)


def test_ties_equal_scipys_games_howell_test():
    groups = [np.random.default_rng(n).normal(-n, 0.5 + n / 5, 4).tolist() for n in range(6)]
    expected = stats.tukey_hsd(*groups, equal_var=False).pvalue[0] >= 0.05
    assert 1 < expected.sum() < 6
    assert [seeds.is_tied(groups[0], other, 6) for other in groups] == expected.tolist()


@pytest.mark.parametrize("count", [3, 5])
def test_an_interval_covers_the_true_mean_95_times_in_100(count):
    spreads = map(seeds.spread_of, np.random.default_rng(0).normal(7, 2, (2000, count)).tolist())
    assert np.mean([each.low <= 7 <= each.high for each in spreads]) == pytest.approx(0.95, abs=0.012)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 5])
def test_ten_equal_settings_are_all_tied_95_times_in_100(count):
    def are_all_tied(scores):
        first, *others = sorted(scores, key=np.mean, reverse=True)
        return all(seeds.is_tied(first, other, 10) for other in reversed(others))

    studies = np.random.default_rng(0).normal(size=(300, 10, count)).tolist()
    assert np.mean(list(map(are_all_tied, studies))) == pytest.approx(0.95, abs=0.03)


def test_a_wild_setting_does_not_hide_the_gap_between_two_steady_ones():
    steady, worse, wild = [0.95, 0.951, 0.949], [0.9, 0.901, 0.899], [0.1, 0.9, 0.5]
    assert [seeds.is_tied(steady, other, 3) for other in (worse, wild)] == [False, True]


def test_a_band_joins_seeds_of_other_steps_and_counts_those_that_it_has():
    band = band_of([[(0, 0), (10, 10), (20, 20)], [(0, 2), (20, 4), (30, 6)], [(0, 4), (10, np.nan)]])
    assert band == [(0, 2, 0, 4, 3), (10, 6.5, 3, 10, 2), (20, 12, 4, 20, 2), (30, 6, 6, 6, 1)]
