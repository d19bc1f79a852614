"""A run's progress as gauges, which Ray's agent on this node serves to Prometheus."""

from ray.util.metrics import Gauge

from raytrain_jobs.events import Event, Restarted, Started, Stepped, Validated

_GAUGES = {
    "step": "Updates made so far.",
    "total_steps": "The length of the run.",
    "loss": "The training loss, as a mean over the last few steps.",
    "samples_per_second": "Training throughput, over all workers.",
    "restarts": "How often this driver's workers have been restarted.",
    "workers": "How many workers train.",
}


class RunMetrics:
    def __init__(self, run_name: str) -> None:
        self._tags = {"run": run_name}
        self._gauges = {name: Gauge(f"raytrain_jobs_{name}", text, ("run",)) for name, text in _GAUGES.items()}
        self._scores = Gauge("raytrain_jobs_validation", "The metrics of the last validation.", ("run", "metric"))
        self._values: dict[str, float] = {"restarts": 0}
        self._metrics: dict[str, float] = {}

    def observe(self, event: Event) -> None:
        """Each event sets every gauge, since Ray stops serving one that has not been set for a while."""
        match event:
            case Started():
                self._values |= {"step": event.step, "total_steps": event.total_steps, "workers": event.workers}
            case Restarted():
                self._values["restarts"] += 1
            case Stepped():
                self._values |= {"step": event.step, "samples_per_second": event.samples_per_second}
                self._values["loss"] = event.losses["loss"]
            case Validated():
                self._metrics = event.metrics
        for name, value in self._values.items():
            self._gauges[name].set(value, self._tags)
        for name, value in self._metrics.items():
            self._scores.set(value, self._tags | {"metric": name})
