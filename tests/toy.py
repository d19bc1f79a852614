"""A regression task with all that makes a loop hard: batch norm, dropout, unused parameters and growth.

Faults are switched on by a file `faults.json` in the data folder, so that they are no part of the recipe.
"""

import json
import os
import signal
import time
from pathlib import Path
from typing import Any, ClassVar

import pyarrow.fs
import torch
import torch.distributed as dist
from pydantic import Field
from torch import nn

from raytrain_jobs.extend import DataSection, Headline, Job, ModelSection, Samples, StepResult, Summary, Task


class ToyData(DataSection):
    count: int = 40
    val_count: int = 5
    noise: float = 0.05
    poisoned: list[int] = Field(default_factory=list)
    unseeded: bool = False


class ToyModel(ModelSection):
    dropout: float = 0.2
    grow_at: int | None = None
    regularise: float = 0.0
    loss_scale: float = 1.0


class ToyJob(Job):
    defaults: ClassVar[dict[str, Any]] = {
        "optimizer": {"name": "adam", "lr": 0.02},
        "schedule": {"name": "cosine"},
        "train": {"steps": 12, "batch_size": 8, "precision": "fp32"},
    }
    data: ToyData
    model: ToyModel = Field(default_factory=ToyModel)

    def trained_groups(self):
        return ("body", "head")


class Network(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(16, 1)
        self.rare = nn.Parameter(torch.ones(1))
        self.table = nn.Parameter(torch.zeros(2))

    def grow(self, size):
        self.table = nn.Parameter(self.table.detach().repeat(size // len(self.table)))

    def load_state_dict(self, state):
        self.grow(len(state["table"]))
        return super().load_state_dict(state)

    def forward(self, inputs):
        outputs = self.head(self.body(inputs))[:, 0] + self.table.mean()
        return outputs * self.rare if inputs[0, 0] > 0.5 else outputs


def example(index):
    inputs = torch.randn(3, generator=torch.Generator().manual_seed(index))
    return inputs, inputs @ torch.tensor([1.0, -2.0, 0.5])


def plan_faults(job, *faults):
    """Each fault is (kind, step, rank), and happens once, before that step (counted from 1)."""
    Path(job["data"]["root"], "faults.json").write_text(json.dumps(faults))


def happened(job):
    return sorted(path.name.removeprefix("happened-") for path in Path(job["data"]["root"]).glob("happened-*"))


def _die_in_next_upload():
    def upload_a_part(source, destination, **options):
        Path(destination, "state.safetensors").write_bytes(Path(source, "state.safetensors").read_bytes()[:100])
        os.kill(os.getpid(), signal.SIGKILL)

    pyarrow.fs.copy_files = upload_a_part


class ToyTask(Task):
    job_type = ToyJob
    headline = Headline("mse", higher_is_better=False)

    def training_samples(self):
        def load(index):
            inputs, target = example(index)
            generator = torch.Generator() if self.job.data.unseeded else None
            if generator:
                generator.seed()
            inputs = inputs + self.job.data.noise * torch.randn(3, generator=generator)
            return {"x": inputs * (torch.nan if index in self.job.data.poisoned else 1), "y": target, "meta": index}

        return Samples([f"sample-{index}" for index in range(self.job.data.count)], load)

    def scoring_samples(self, split):
        names = [f"held-out-{index}" for index in range(self.job.data.val_count)]
        return Samples(names, lambda index: dict(zip("xy", example(1000 + index), strict=True)))

    def build_model(self, first_start):
        return Network(self.job.model.dropout)

    def parameter_groups(self, model):
        return {"body": model.body.parameters(), "head": [*model.head.parameters(), model.rare, model.table]}

    def adapt(self, model, step):
        self._misbehave(step + 1)
        if step == self.job.model.grow_at:
            model.grow(4)

    def _misbehave(self, step):
        root, rank = Path(self.job.data.root), dist.get_rank() if dist.is_initialized() else 0
        faults = json.loads((root / "faults.json").read_text()) if (root / "faults.json").exists() else []
        for kind, *when in faults:
            marker = root / f"happened-{kind}-{step}"
            if when != [step, rank] or (marker.exists() and kind != "raise"):
                continue
            with marker.open("a") as file:
                file.write(f"{os.getpid()}\n")
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif kind == "kill_in_save":
                _die_in_next_upload()
            elif kind == "raise":
                raise ZeroDivisionError("the toy task divided by zero")
            elif kind == "exhaust":
                torch.empty(2**50)
            elif kind == "hang":
                time.sleep(600)
            elif kind == "terminate_in_a_call":
                import ray

                call = ray.remote(num_cpus=0)(lambda: time.sleep(600)).remote()
                os.kill(os.getpid(), signal.SIGTERM)
                ray.get(call)
            elif kind == "outlast_group":
                while dist.is_initialized():
                    time.sleep(0.01)
                dist.barrier()
            elif kind == "pause":  # until the test has done its part
                while not (root / f"go-{step}").exists():
                    time.sleep(0.05)

    def step(self, model, batch):
        outputs = model(batch["x"]).float()
        errors = outputs - batch["y"]
        config = self.job.model
        penalty = config.regularise * model.head.weight.square().sum() if config.regularise else None
        picture = torch.full((3, 4, 4), 7, dtype=torch.uint8)
        loss = config.loss_scale * errors.square().mean()
        return StepResult(outputs, loss, {"mae": errors.abs().mean()}, {"flat": picture}, penalty)

    def tally(self, output, batch):
        return {"squares": (output - batch["y"]).double().square().sum(), "count": torch.tensor(len(output))}

    def summarise(self, totals):
        return Summary({"mse": float(totals["squares"] / totals["count"]), "count": float(totals["count"])})

    def preview(self, output, batch):
        return torch.zeros(3, 4, 4, dtype=torch.uint8)
