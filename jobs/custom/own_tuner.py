"""A task's train_loop_per_worker under your own Tuner, with nothing else of this package.

python jobs/custom/own_tuner.py raytrain-demo/segmentation-data runs
"""

import sys
from pathlib import Path

import ray.train
from ray import tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from raytrain_jobs.tasks.segmentation import train_loop_per_worker


def trial(config: dict) -> None:
    job = {
        "data": {"root": config["root"], "augment": {"crop": 96}},
        "model": {"backbone": "test_resnet", "pretrained": False, "head_channels": 32},
        "optimizer": {"name": "adamw", "lr": config["lr"]},
        "train": {"steps": 40, "validate_every": 20},
        "run": {"checkpoint_every": 20},  # only at validations, so that every report has the metric
    }
    name = f"trial-{tune.get_context().get_trial_id()}"
    TorchTrainer(
        train_loop_per_worker,
        train_loop_config=job,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(name=name, storage_path=config["storage"], callbacks=[TuneReportCallback()]),
    ).fit()


if __name__ == "__main__":
    root, storage = (str(Path(argument).absolute()) for argument in sys.argv[1:])
    results = tune.Tuner(
        tune.with_resources(trial, {"memory": 10**8}),  # Tune does not count the trainer's workers
        param_space={"root": root, "storage": storage, "lr": tune.loguniform(1e-4, 1e-2)},
        tune_config=tune.TuneConfig(metric="miou", mode="max", num_samples=2, max_concurrent_trials=2),
        run_config=tune.RunConfig(storage_path=storage),
    ).fit()
    best = results.get_best_result()
    print(best.config["lr"], best.metrics["miou"])
