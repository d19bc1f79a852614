"""The verdict of repeats, and the parameters' effects."""

import numpy as np
import pytest
from scipy import stats

from raytrain_jobs.storage.records import Search, Trial
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.analysis import effects, verdict, wanted_repeats


def search_of(rows):
    trials = [
        Trial(name=f"trial-{number}", params=params, state="finished", curve=[(1, score)])
        for number, (params, score) in enumerate(rows)
    ]
    return Search(task="toy", metric="mse", mode="min", trials=trials)


def repeated(toy_job, scores):
    job = build_task(toy_job | {"tune": {"repeats": 4, "finalists": len(scores) - 1}}).job
    search = search_of([({"optimizer.lr": rate}, score) for rate, score in ((0.02, 3), (0.1, 1), (0.2, 2), (0.3, 9))])
    search.repeats = wanted_repeats(job, search)
    for repeat in search.repeats:
        repeat.state, repeat.curve = "finished", [(1, scores[repeat.of][repeat.seed - 1])]
    search.verdict = verdict(job, search)
    return search


@pytest.mark.parametrize("shift", np.linspace(0, 0.3, 13))
def test_the_verdict_is_a_paired_t_test_that_allows_for_the_finalists(toy_job, shift):
    written, second = np.array([3.0, 3.5, 2.5, 4.0]), np.array([3.1, 3.4, 2.5, 3.9]) - shift
    search = repeated(toy_job, {None: written, "trial-1": written + 1, "trial-2": second})
    p_value = stats.ttest_rel(written, second, alternative="greater").pvalue
    assert ("exceeds the noise" in search.verdict.sentence) == (p_value < 0.05 / 2)
    assert search.best.name == "trial-2"  # though trial-1 was the best with the search's seed


def test_the_job_as_written_is_best_if_other_seeds_show_no_gain(toy_job):
    assert repeated(toy_job, {None: [3, 3, 3, 3], "trial-1": [3.1, 2.9, 3.5, 3.2]}).best.name == "trial-0"


def test_effects_rank_what_matters_first_also_where_the_middle_is_best():
    random = np.random.RandomState(0)
    draws = [
        {"idle": random.rand(), "kind": random.choice(["a", "b"]).item(), "rate": random.rand()} for _ in range(200)
    ]
    found = effects(search_of([(one, abs(one["rate"] - 0.5) + 0.12 * (one["kind"] == "a")) for one in draws]))
    assert list(found) == ["rate", "kind", "idle"]
    assert found["rate"] > 0.6 > found["kind"] > 0.1 > found["idle"]


def test_a_choices_effect_is_kruskal_and_walliss_eta_squared():
    groups = {"a": [1, 2, 5, 4.5], "b": [3, 7, 8, 6.5], "c": [4, 6, 9, 10]}
    found = effects(search_of([({"kind": kind}, score) for kind, scores in groups.items() for score in scores]))
    assert found["kind"] == pytest.approx((stats.kruskal(*groups.values()).statistic - 3 + 1) / (12 - 3), abs=1e-3)


def test_a_recipe_that_was_tried_twice_is_one_finalist(toy_job):
    job = build_task(toy_job | {"tune": {"repeats": 2, "finalists": 2}}).job
    search = search_of([({"optimizer.lr": rate}, score) for rate, score in ((0.02, 3), (0.1, 1), (0.1, 1), (0.3, 2))])
    assert {repeat.of for repeat in wanted_repeats(job, search)} == {None, "trial-1", "trial-3"}
