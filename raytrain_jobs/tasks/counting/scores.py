"""MAE, RMSE, NAE, precision, recall and F1, as sums and counts. By category, each total has an entry for each."""

import math
from typing import Any

import torch
from torch import Tensor

from raytrain_jobs.engine.task import Summary, Totals
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.localisation import count_matches

_BASELINE = "baseline_"


def tally_counts(predicted: Tensor, labelled: Tensor, guess: Tensor | None) -> Totals:
    """All are float64, and [B] or [B, categories]."""
    totals = _tally_errors(predicted, labelled) | {"predicted": predicted.sum(dim=0), "labelled": labelled.sum(dim=0)}
    return totals | ({} if guess is None else _tally_errors(guess, labelled, _BASELINE))


def _tally_errors(predicted: Tensor, labelled: Tensor, prefix: str = "") -> Totals:
    errors, occupied = (predicted - labelled).abs(), labelled > 0
    values = {
        "images": torch.ones_like(labelled),
        "occupied_images": occupied,
        "absolute": errors,
        "squared": errors.square(),
        "relative": errors * occupied / labelled.clamp(min=1),
    }
    return {prefix + name: value.sum(dim=0) for name, value in values.items()}


def tally_points(found: list[Tensor], labelled: list[Tensor], radius: float) -> Totals:
    """Of one image. Both have [N, 2] for each density map."""
    matched = [count_matches(*pair, radius) for pair in zip(found, labelled, strict=True)]
    counts = {"matched_points": matched, "found_points": [len(points) for points in found]}
    return {name: torch.tensor(by_map).squeeze(0) for name, by_map in counts.items()}


def summarise(totals: Totals, config: CountDataConfig, whole_counts: bool = False) -> Summary:
    """The metrics pool the categories, so `mae` is the mean of theirs."""
    metrics = _metrics({name: float(value.sum()) for name, value in totals.items()})
    if config.by_category:
        table = [
            {"category": category, **_metrics({name: float(value[number]) for name, value in totals.items()})}
            for number, category in enumerate(config.category_names)
        ]
        poor = name_some([row["category"] for row in table if _is_poor(row)])
        problem = poor and f"The MAE of {poor} is no better than that of always guessing the same count."
    else:
        guess = f"always {config.baseline_count:.{0 if whole_counts else 1}f}"
        own = {name: value for name, value in metrics.items() if not name.startswith(_BASELINE)}
        baseline = {name.removeprefix(_BASELINE): value for name, value in metrics.items() if name not in own}
        table, problem = [{"predictor": "model", **own}, {"predictor": guess, **baseline}], ""
        if _is_poor(metrics):
            problem = f"The MAE of {own['mae']:.3g} is no better than the {baseline['mae']:.3g} of guessing {guess}."
    causes = (
        "The likely causes are points that miss their objects (see the sheet of `raytrain-jobs check`), "
        "too few steps, or an optimizer.lr that is too high."
    )
    return Summary(metrics, table, f"{problem} {causes}" if problem else None)


def _is_poor(metrics: dict[str, Any]) -> bool:
    return bool(metrics.get("baseline_mae")) and not metrics["mae"] < metrics["baseline_mae"]


def _metrics(sums: dict[str, float]) -> dict[str, float]:
    """A ratio with nothing to divide by is 0. Training crops have neither points nor a baseline."""
    metrics = _errors(sums)
    if "matched_points" in sums:
        matched, found, labelled = sums["matched_points"], sums["found_points"], sums["labelled"]
        metrics |= {"precision": matched / max(1, found), "recall": matched / max(1, labelled)}
        metrics["f1"] = 2 * matched / max(1, found + labelled)
    return metrics | _errors(sums, _BASELINE)


def _errors(totals: dict[str, float], prefix: str = "") -> dict[str, float]:
    """NAE is over the images that have people."""
    sums = {name.removeprefix(prefix): value for name, value in totals.items() if name.startswith(prefix)}
    if "images" not in sums:
        return {}
    errors = {"mae": sums["absolute"] / sums["images"], "rmse": math.sqrt(sums["squared"] / sums["images"])}
    errors |= {"nae": sums["relative"] / sums["occupied_images"]} if sums["occupied_images"] else {}
    return {prefix + name: value for name, value in errors.items()}


def sample_row(totals: Totals, categories: list[str]) -> dict[str, float]:
    labelled, predicted = totals["labelled"], totals["predicted"]
    row = {"count": int(labelled.sum()), "predicted": float(predicted.sum()), "mae": float(totals["absolute"].mean())}
    row |= {name: int(totals[name].sum()) for name in ("found_points", "matched_points")}
    for number, name in enumerate(categories):
        row |= {f"count_{name}": int(labelled[number]), f"predicted_{name}": float(predicted[number])}
    return row
