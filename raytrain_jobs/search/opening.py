"""Decides whether a job starts a search, continues it, or is refused."""

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.engine.opening import require_first_weights, sample_names
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage import recipe
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.search import SEARCH_FILE, Search, read_search, write_search
from raytrain_jobs.storage.status import STATUS_FILE

_MAY_CHANGE = ("name", "data.root", "tune.trials", "tune.time_budget", "tune.concurrency")


def search_folder(job: Job) -> RunFolder:
    """A job that was trained before it is searched keeps its run."""
    storage = RunFolder.at(job.run.storage)
    is_taken = storage.is_file(f"{job.name}/{STATUS_FILE}") or storage.is_file(f"{job.name}-search/{SEARCH_FILE}")
    return storage.child(f"{job.name}-search" if is_taken else job.name)


def new_search(task: Task) -> Search:
    config, headline = task.job.tune, task.headline
    metric = config.metric or headline.name
    own_mode = "max" if headline.higher_is_better else "min"
    if metric == headline.name and config.mode not in (None, own_mode):
        raise InputError(f"tune.mode is {config.mode}, but the best {metric} is the {own_mode}; remove it.")
    mode = config.mode or (own_mode if metric == headline.name else "min" if metric.endswith("loss") else None)
    if mode is None:
        raise InputError(f"tune.metric is {metric}, so tune.mode must say whether its min or its max is best.")
    return Search.model_validate({"task": task.job.task, "metric": metric, "mode": mode})


def open_search(task: Task, as_written: Job, folder: RunFolder, fresh: bool) -> Search:
    """`task` is resolved, and `as_written` is its job from before."""
    if (folder.is_file("") or folder.list()) and not folder.is_file(SEARCH_FILE):
        raise InputError(f"{folder.location} exists and is not a search; choose another name or run.storage.")
    search = read_search(folder) if folder.is_file(SEARCH_FILE) and not fresh else None
    if search:
        is_same_task = search.task == as_written.task  # then keys that a later release adds get their defaults
        before = (
            recipe.stored_job(folder, type(as_written)).model_dump() if is_same_task else recipe.stored_values(folder)
        )
        changes = recipe.differences(flatten(before), flatten(as_written.model_dump()), _MAY_CHANGE)
        changes += recipe.sample_changes(folder, sample_names(task))
        changes += recipe.label_changes(folder, task.label_checksums())  # trials on other labels would not compare
        has_scores = any(trial.curve for trial in search.trials)
        if changes and has_scores:
            raise recipe.refusal(folder, changes, "search")
        # So that mending a job whose trials all failed just works.
        if changes or not (has_scores or any(trial.state == "running" or trial.may_pass for trial in search.trials)):
            search = None
    if search is None:
        if folder.list():
            require_first_weights(as_written)
        recipe.set_aside(folder, as_written)
        search = new_search(task)
    search.state = "running"
    write_search(folder, search)
    recipe.write_job(folder, as_written)
    recipe.write_samples(folder, sample_names(task), task.label_checksums())
    return search
