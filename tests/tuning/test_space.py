import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.storage.records import Search, Trial
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.proposals import Proposer
from raytrain_jobs.tuning.space import applied

RATES = {"space": {"optimizer.lr": {"log_uniform": [0.001, 0.1]}}}


@pytest.mark.parametrize(
    ("tune", "sentence"),
    [
        ({}, "tune.space is missing"),
        ({"space": {"optimizer.lrr": {"uniform": [0.1, 1]}}}, "did you mean optimizer.lr"),
        (
            {"space": {"optimizer.lr": {"uniform": [-1, 1]}}},
            r"tune.space.optimizer.lr can be -1.0, but then: .*greater than 0",
        ),
        ({"space": {"optimizer.lr": {"loguniform": [0.1, 1]}}}, "did you mean tune.space.optimizer.lr.log_uniform"),
        ({"space": {"optimizer.lr": {"log_uniform": [1, 0.1]}}}, r"a pair \[lowest, highest\]"),
        ({"space": {"optimizer.lr": {"grid": [1], "choice": [2]}}}, "exactly one of"),
        ({"space": {"train.steps": {"uniform": [10, 20]}}}, "must be a whole number"),
        ({"space": {"run.workers": {"grid": [1, 2]}}}, "cannot be searched"),
        ({"space": {"seed": {"grid": [1, 2]}}, "trials": 2}, "the grid and the job as written make 3"),
        ({"space": {"seed": {"grid": [1, 2]}}, "search": "optuna"}, "which Optuna does not take"),
        ({"space": {"seed": {"grid": [1, 2]}}, "metric": "mae"}, "tune.mode must say"),
        ({"space": {"seed": {"grid": [1, 2]}}, "scheduler": "none", "grace": 2}, "tune.grace is 2, but has no effect"),
        ({"space": {"optimizer.momentum": {"uniform": [0, 0.9]}}}, "optimizer.momentum .* does not apply"),
        ({"space": {"optimizer": {"choice": [{"name": "adam", "momentum": 0.5}]}}}, "momentum .* does not apply"),
        (RATES | {"scheduler": "pbt", "trials": 1}, "needs a population"),
        (RATES | {"scheduler": "pbt", "search": "optuna"}, "tune.search .* has no effect"),
        ({"space": {"model.dropout": {"uniform": [0, 0.5]}}, "scheduler": "pbt"}, "model.dropout, which cannot change"),
        ({"space": {"optimizer.name": {"choice": ["sgd"]}}, "scheduler": "pbt"}, "optimizer.name, which cannot change"),
        (RATES | {"scheduler": "ray.tune.schedulers:PopulationBasedTraining"}, "use pbt"),
        (RATES | {"scheduler": "collections:Counter"}, "tune.scheduler is collections:Counter, which"),
        (RATES | {"scheduler": "ray.tune.schedulers:ASHAScheduler", "scheduler_options": {"x": 1}}, "keyword .* 'x'"),
        (RATES | {"search": "collections:Counter"}, "it is no ray.tune.search.Searcher"),
        (RATES | {"repeats": 1}, "cannot show the noise"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(toy_job, tmp_path, tune, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.tune(toy_job | {"tune": tune})
    assert not (tmp_path / "runs").exists()


def proposals(job, tune, score=lambda params: 0.0):
    proposer, search = Proposer(build_task(job | {"tune": tune}).job, job), Search(task="toy", metric="mse", mode="min")
    for _ in range(proposer.count):
        params = proposer.propose(search)
        search.trials.append(Trial(name="", params=params, state="finished", curve=[(1, score(params))]))
    return [trial.params for trial in search.trials]


def test_a_grid_tries_each_point_once_starting_with_the_job_as_written(toy_job):
    tried = proposals(toy_job, {"space": {"seed": {"grid": [1, 0]}, "model.dropout": {"grid": [0.2, 0.5]}}})
    assert [tuple(params.values()) for params in tried] == [(0, 0.2), (1, 0.2), (1, 0.5), (0, 0.5)]


def test_draws_cover_their_ranges(toy_job):
    space = {
        "optimizer.lr": {"log_uniform": [1e-4, 1]},
        "model.dropout": {"uniform": [0, 0.5]},
        "seed": {"integer": [1, 3]},
    }
    rates, dropouts, seeds = zip(
        *(params.values() for params in proposals(toy_job, {"space": space, "trials": 401})[1:]), strict=True
    )
    assert sum(rate < 0.01 for rate in rates) == pytest.approx(200, abs=35)
    assert sum(dropouts) / 400 == pytest.approx(0.25, abs=0.03)
    assert set(seeds) == {1, 2, 3}


def test_optuna_closes_in_on_the_best_value(toy_job):
    tune = {"search": "optuna", "trials": 60, "space": {"model.dropout": {"uniform": [0, 0.9]}}}
    late = proposals(toy_job, tune, lambda params: abs(params["model.dropout"] - 0.7))[-30:]
    assert sum(abs(params["model.dropout"] - 0.7) < 0.1 for params in late) >= 13  # chance gives 7


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_key_applies_only_where_it_exists(toy_job, search):
    space = {"optimizer.name": {"choice": ["sgd", "adamw"]}, "optimizer.momentum": {"uniform": [0.5, 0.9]}}
    job = toy_job | {"optimizer": {"name": "adam", "eps": 0.1}}
    tried = proposals(job, {"space": space, "trials": 12, "search": search})[1:]
    assert {params["optimizer.name"] for params in tried} == {"sgd", "adamw"}
    for params in tried:
        optimizer = build_task(applied(job, params)[0]).job.optimizer
        if params["optimizer.name"] == "sgd":
            assert optimizer.momentum == params["optimizer.momentum"]
        else:
            assert (list(params), optimizer.eps) == (["optimizer.name"], 0.1)


def test_a_grid_does_not_repeat_a_job_for_a_key_that_does_not_apply(toy_job):
    space = {"optimizer.name": {"grid": ["sgd", "adamw"]}, "optimizer.momentum": {"grid": [0.5, 0.9]}}
    tried = proposals(toy_job, {"space": space})
    assert [tuple(params.values()) for params in tried] == [("adam",), ("sgd", 0.5), ("sgd", 0.9), ("adamw",)]


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_choice_may_be_a_whole_section(toy_job, search):
    sections = [{"name": "one_cycle"}, {"name": "step", "every": 3}]
    job = toy_job | {"schedule": {"name": "poly", "warmup": 2}}
    space = {"schedule": {"choice": sections}, "schedule.gamma": {"uniform": [0.2, 0.8]}}
    tried = proposals(job, {"space": space, "trials": 10, "search": search})[1:]
    schedules = [build_task(applied(job, params)[0]).job.schedule for params in tried]
    assert {(one.name, one.warmup, getattr(one, "every", None)) for one in schedules} == {
        ("one_cycle", 0, None), ("step", 0, 3),
    }  # fmt: skip
    assert [getattr(one, "gamma", None) for one in schedules] == [params.get("schedule.gamma") for params in tried]


def test_a_grid_beside_a_drawn_key_that_the_job_lacks_repeats_no_trial(toy_job):
    space = {"optimizer.name": {"grid": ["adam", "sgd"]}, "optimizer.momentum": {"uniform": [0.5, 0.9]}}
    first, *others = proposals(toy_job, {"space": space, "trials": 6})
    assert first == {"optimizer.name": "adam"}
    assert len({params["optimizer.momentum"] for params in others}) == 5


def test_a_built_in_schedule_may_be_tried_against_the_jobs_own(toy_job):
    job = toy_job | {"schedule": {"factory": "tests.engine.test_own_optimizers:chained"}}
    tried = proposals(job, {"space": {"schedule.name": {"grid": ["cosine", "custom"]}}})
    assert [build_task(applied(job, params)[0]).job.schedule.name for params in tried] == ["custom", "cosine"]
