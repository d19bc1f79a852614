"""A command's result on standard output: as text, or as one JSON object."""

import json
import math
import os
import shlex
import sys
import traceback
from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console

from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.text import PlainConsole, named_numbers, number, print_table
from raytrain_jobs.errors import RunStopped, name_some

if TYPE_CHECKING:
    from raytrain_jobs.commands.cross_validation import CrossValidationResult
    from raytrain_jobs.commands.demo import DemoResult
    from raytrain_jobs.commands.doctor import DoctorResult
    from raytrain_jobs.commands.drill import DrillResult
    from raytrain_jobs.commands.predicting import PredictResult
    from raytrain_jobs.commands.preparing import CheckResult, InitResult
    from raytrain_jobs.commands.runs import ReportResult, RunsResult
    from raytrain_jobs.commands.scoring import EvalResult
    from raytrain_jobs.commands.submit import SubmitResult
    from raytrain_jobs.commands.submitted import FetchResult, LogsResult, StatusResult
    from raytrain_jobs.commands.trained_models import ExportResult
    from raytrain_jobs.commands.training import TrainResult
    from raytrain_jobs.commands.tune import TuneResult
    from raytrain_jobs.commands.view import ViewResult

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def print_result(command: str, result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_finite(asdict(result)), default=str))
    else:
        globals()[f"_describe_{command}"](PlainConsole(sys.stdout), result)


def _finite(value: object) -> object:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_error(error: Exception, as_json: bool) -> None:
    message = "\n".join([str(error), *getattr(error, "__notes__", [])])
    text = message if isinstance(error, RunStopped) else f"Error: {message}"
    PlainConsole(sys.stderr).print(text, style="red")
    if os.environ.get("RAYTRAIN_JOBS_TRACEBACK"):
        traceback.print_exception(error)
    if as_json:
        print(json.dumps({"error": message}))


def _describe_export(console: Console, result: "ExportResult | PredictResult") -> None:
    written = result.files[0] if len(result.files) == 1 else f"{len(result.files)} files into {result.out}"
    console.print(f"Wrote {written}")
    if unreadable := getattr(result, "unreadable", None):
        console.print(f"Left out {len(unreadable)} that cannot be read: {name_some(unreadable)}.", style="yellow")


def _describe_demo(console: Console, result: "DemoResult") -> None:
    score, baseline = number(result.metrics[result.headline]), number(result.baseline)
    console.print(f"Validation {result.headline}: {score} (a trivial baseline scores {baseline})", style="bold")
    console.print(f"Job file: {result.job}\nRun folder: {result.run}")
    if result.previews:
        console.print(f"Picture: {result.previews[0]}")


def _describe_init(console: Console, result: "InitResult") -> None:
    job = shlex.quote(str(result.job))
    console.print(f"Wrote {result.job}" + (f", for {result.format} data." if result.format else "."))
    if result.faults:
        console.print(f"The data has {result.faults} faults to mend first: raytrain-jobs check {job}", style="yellow")
    else:
        console.print(f"Next: raytrain-jobs check {job}, and then raytrain-jobs train {job}")


def _describe_check(console: Console, result: "CheckResult") -> None:
    print_table(console, result.statistics)
    for warning in result.warnings:
        console.print(f"Warning: {warning.file}: {warning.message}", style="yellow")
    for fault in result.faults:
        console.print(f"Fault: {fault.message}", style="red")
    console.print(f"{len(result.faults)} faults and {len(result.warnings)} warnings.", style="bold")
    if result.sheet:
        console.print(f"Samples: {result.sheet}")


def _describe_doctor(console: Console, result: "DoctorResult") -> None:
    styles = {"ok": None, "warning": "yellow", "failure": "red"}
    nodes = dict.fromkeys([*(check.node for check in result.checks if check.node), None])
    for node in nodes:
        console.print(f"On {node}" if node else "The run", style="bold")
        for check in (check for check in result.checks if check.node == node):
            console.print(f"  {check.status:8} {check.name:11} {check.found}", style=styles[check.status])
            if check.fix:
                console.print(f"  {'':8} {'fix':11} {check.fix}")
    counts = Counter(check.status for check in result.checks)
    console.print(f"{counts['failure']} failures and {counts['warning']} warnings.", style="bold")


def _describe_train(console: Console, result: "TrainResult") -> None:
    console.print(f"Finished at step {result.step}: {named_numbers(result.metrics)}")
    if result.skipped_steps:
        console.print(f"{result.skipped_steps} steps were skipped for a non-finite loss or gradient.", style="yellow")
    if result.best_step not in (None, result.step):
        console.print(f"Best at step {result.best_step}: {named_numbers(result.best_metrics)}")
    console.print(f"Run folder: {result.run}\nReport: {result.report}")
    if result.previews:
        console.print(f"Picture: {result.previews[0]}")


def _describe_cross_validate(console: Console, result: "CrossValidationResult") -> None:
    headline, folds = result.headline, result.folds
    print_table(
        console, [{"fold": of["fold"], headline: of["metrics"][headline], "run": str(of["run"])} for of in folds]
    )
    print_table(
        console, [{"metric": name, "mean": mean, "std": result.std[name]} for name, mean in result.mean.items()]
    )
    spread = f"with a standard deviation of {number(result.std[headline])}"
    console.print(f"Over {len(folds)} folds: {headline} {number(result.mean[headline])}, {spread}", style="bold")


def _describe_drill(console: Console, result: "DrillResult") -> None:
    before, after = result.workers
    console.print(f"{result.steps} steps, two kills, and run.workers changed from {before} to {after}.")
    console.print(f"Recovery from the first kill took {result.recovery_seconds} s.")
    if result.identical:
        console.print("The weights are identical.", style="bold green")
        return
    console.print(f"The weights differ: {name_some(result.differing)}.", style="bold red")
    console.print(
        "Look for random numbers that come from no global generator of torch, NumPy or Python, for state "
        "outside the model's state_dict, and for GPU operations without a deterministic kernel."
    )
    console.print(f"The two runs: {result.runs[0]} and {result.runs[1]}")


def _describe_eval(console: Console, result: "EvalResult") -> None:
    print_table(console, result.table)
    console.print("Worst samples:")
    print_table(console, result.worst)
    console.print(f"Step {result.step} on {result.samples} {result.split} samples:")
    console.print(named_numbers(result.metrics), style="bold")
    console.print(f"Scores by sample, with pictures beside them: {result.scores_file}")


def _describe_tune(console: Console, result: "TuneResult") -> None:
    metric, best, trials = result.metric, result.best, result.trials
    rows = [{"trial": t["name"], "state": t["state"], "step": t["step"], metric: t["score"]} for t in trials]
    print_table(console, [row | trial["params"] for row, trial in zip(rows, trials, strict=True)])
    gain = f"{metric} {number(best['score'])}"
    if not result.takeovers:  # in which the job as written has changed too
        gain += f", against {number(trials[0]['score'])} for the job as written"
    console.print(f"Best: {best['name']}, with {gain}: {named_numbers(best['params'])}", style="bold")
    if result.takeovers:
        console.print(f"It had these values at its end. Trials took another's weights {len(result.takeovers)} times.")
        for change in best["changes"]:
            console.print(f"  after step {change['step']}: {named_numbers(change['values'])}")
    if result.verdict:
        console.print(result.verdict["sentence"], style="bold")
    if len(result.effects) > 1:
        shares = ", ".join(f"{key} {share:.0%}" for key, share in result.effects.items())
        console.print(f"Share of the differences between trials that each parameter explains: {shares}.")
    taken, planned = (sum(trial[key] for trial in trials) for key in ("step", "total_steps"))
    console.print(f"The trials took {taken:,} of their {planned:,} steps.")
    console.print(f"Search folder: {result.run}\nBest job: {result.best_job}")


def _describe_submit(console: Console, result: "SubmitResult") -> None:
    if result.status == "DRY_RUN":
        own = [name for name in result.files if not name.startswith("raytrain_jobs/")]
        files = [f"raytrain_jobs/ ({len(result.files) - len(own)} files)", *own]
        sent = {"address": result.address, "entrypoint": result.entrypoint, "runtime_env": result.runtime_env}
        console.print(dump_yaml(sent | {"files": files, "job.yaml": result.job}), end="")
    if result.status == "SUBMITTED":
        for verb in ("status", "logs --follow", "stop", "fetch"):
            console.print(f"raytrain-jobs {verb} {shlex.join([result.submission_id, '--address', result.address])}")
    console.print(f"Run folder: {result.run}")


def _describe_status(console: Console, result: "StatusResult") -> None:
    facts = [result.state]
    if result.trials:
        facts.append(f"{result.trials['ended']} of {result.trials['total']} trials ended")
    elif result.step is not None:
        facts.append(f"step {result.step} of {result.total_steps}")
    if result.seconds_left is not None:
        facts.append(f"{timedelta(seconds=round(result.seconds_left))} left")
    if result.saved_step is not None and result.state != "finished":
        facts.append(f"saved at step {result.saved_step}")
    console.print(f"{result.name}: {', '.join(facts)}", style="bold")
    scores = {"loss": result.loss, str(result.metric): result.score, f"best {result.metric}": result.best}
    known = named_numbers({name: value for name, value in scores.items() if value is not None})
    for line in filter(None, (known, result.waiting_for, result.error, result.run and f"Run folder: {result.run}")):
        console.print(line)
    console.print(f"Job: {result.submission_id}")


_describe_stop = _describe_status


def _describe_logs(console: Console, result: "LogsResult") -> None:
    console.print(result.text, end="")


def _describe_fetch(console: Console, result: "FetchResult") -> None:
    console.print(f"Copied {len(result.files)} files of {result.run} into {result.out}")
    console.print(f"Weights: {result.weights or 'none yet'}\nReport: {result.report}")


def _describe_runs(console: Console, result: "RunsResult") -> None:
    rows = []
    for row in result.runs:
        step = "/".join(str(step) for step in (row["step"], row["total_steps"]) if step is not None)
        best = "-" if row["best"] is None else f"{row['metric']} {number(row['best'])}"
        age = next((f"{count:.0f} {unit}" for unit, size in _UNITS if (count := row["age_seconds"] // size)), "now")
        rows += [{key: row[key] or "-" for key in ("name", "task", "state")} | {"step": step, "best": best, "age": age}]
    print_table(console, rows)
    if not rows:
        console.print(f"There are no runs in {result.storage}.")


_describe_predict = _describe_export


def _describe_report(console: Console, result: "ReportResult") -> None:
    console.print(f"Wrote {result.out}")


def _describe_view(console: Console, result: "ViewResult") -> None:
    console.print(f"Showed {result.run} at step {result.step}.")
