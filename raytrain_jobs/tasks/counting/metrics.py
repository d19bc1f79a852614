"""MAE, RMSE and NAE, as sums and counts."""

import math

from torch import Tensor

from raytrain_jobs.engine.task import Totals


def tally_errors(predicted: Tensor, labelled: Tensor, prefix: str = "") -> Totals:
    """Both are [B], float64."""
    errors, occupied = (predicted - labelled).abs(), labelled > 0
    sums = {
        "images": labelled.new_full((), len(labelled)),
        "occupied_images": occupied.sum(),
        "absolute": errors.sum(),
        "squared": errors.square().sum(),
        "relative": (errors * occupied / labelled.clamp(min=1)).sum(),
    }
    return {prefix + name: value for name, value in sums.items()}


def summarise_errors(totals: Totals, prefix: str = "") -> dict[str, float]:
    """NAE is over the images that have people."""
    sums = {name.removeprefix(prefix): float(value) for name, value in totals.items() if name.startswith(prefix)}
    if "images" not in sums:
        return {}
    metrics = {"mae": sums["absolute"] / sums["images"], "rmse": math.sqrt(sums["squared"] / sums["images"])}
    return metrics | ({"nae": sums["relative"] / sums["occupied_images"]} if sums["occupied_images"] else {})
