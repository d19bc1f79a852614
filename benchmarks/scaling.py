"""The gradient and the arithmetic of the full-size recipes, for estimates on paper. It is not run by default."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import Result, Setting, summary
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task

_RECIPES = {
    "segmentation/voc": ["model.pretrained=false", "data.format=auto", "data.classes=21"],
    "counting/shanghaitech-b": ["model.pretrained=false"],
    "rendering/blender": [],
}


def measure(setting: Setting) -> Iterator[Result]:
    for recipe, overrides in _RECIPES.items():
        name, file = recipe.partition("/")[0], Path(__file__).parent.parent / f"jobs/{recipe}.yaml"
        import_module(f"raytrain_jobs.tasks.{name}.demo").write_data(root := setting.folder / f"scaling-{name}")
        task = resolve_job(build_task(read_job(file, [f"data.root={root}", *overrides])))
        model, batch = (
            task.training.build_model(first_start=True),
            task.data.collate([task.data.training_samples().load(0)]),
        )
        with FlopCounterMode(display=False) as counter:
            loss = task.training.step(model, batch).loss
        loss.backward()  # taken as twice the forward pass: the counter overrates that of grouped convolutions
        operations = 3 * counter.get_total_flops() * task.data.samples_per_micro_batch
        gradient = sum(parameter.grad.nbytes for parameter in model.parameters() if parameter.grad is not None)
        yield summary(f"{recipe}, MB of gradient", [gradient / 1e6])
        yield summary(f"{recipe}, TFLOP a micro-batch", [operations / 1e12])
