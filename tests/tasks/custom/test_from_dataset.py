"""`extend.DatasetTask`, torchmetrics, and the examples that use them."""

import re
from collections import namedtuple
from pathlib import Path

import plain_script
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset, random_split

import raytrain_jobs
from raytrain_jobs import InputError, extend
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.sampling import Plan, Purpose, seed_generators
from raytrain_jobs.tasks import build_task
from tests.support import REPOSITORY, status, weights

MOVED = REPOSITORY / "jobs/custom/moved.yaml"
Pair = namedtuple("Pair", "x y")


def test_the_moved_script_has_the_scripts_weights_and_scores_on_the_same_batches(tiny_data, tmp_path):
    root = tiny_data("moved")
    overrides = [f"data.root={root}", f"run={{workers: 0, gpu: false, storage: {tmp_path}}}"]
    result, plan = raytrain_jobs.train(MOVED, *overrides), Plan.of(build_task(read_job(MOVED, overrides)))

    class SameBatches:
        steps = iter(range(30))

        def __len__(self):
            return 3

        def __iter__(self):
            return (plan.indices(next(self.steps), 0) for _ in range(3))

    seed_generators(0, Purpose.WEIGHTS)
    model, train, val = plain_script.network(2), *(plain_script.photos(root / split) for split in ("train", "val"))
    scores = plain_script.fit(model, DataLoader(train, batch_sampler=SameBatches()), val)
    torch.testing.assert_close(weights(result.run), dict(model.state_dict()), rtol=0, atol=0)
    assert {name: result.metrics[name] for name in scores} == scores


def test_the_page_shows_the_examples_own_code_and_the_task_is_short():
    example, page = (REPOSITORY / "jobs/custom/moved.py").read_text(), REPOSITORY / "docs/moving-a-script.md"
    shown = [line for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text()) for line in block.splitlines()]
    assert {line.strip() for line in example.splitlines()[1:]} == {line.strip() for line in shown}
    assert len(example.partition("\n\n\ndef optimizer")[0].splitlines()) < 30


@pytest.mark.slow
@pytest.mark.long
def test_the_drill_passes_on_the_moved_script(ray_cluster, tiny_data, tmp_path):
    overrides = f"data.root={tiny_data('moved')}", f"run.storage={tmp_path}", "train.micro_batch_size=4"
    result = raytrain_jobs.drill(MOVED, *overrides, "run.gpu=false")
    assert (result.identical, result.workers) == (True, [2, 1])


class Line(extend.DatasetTask):
    """Its split is drawn from the global generator, as scripts do."""

    headline = extend.Headline("spearman", higher_is_better=True)

    def dataset(self, split):
        x = torch.linspace(-2, 2, 31)[:, None]
        return random_split(TensorDataset(x, x[:, 0] + torch.randn(31)), [24, 7])[split == "val"]

    def build_model(self, first_start):
        return torch.nn.Linear(1, 1)

    def step(self, model, batch):
        return extend.StepResult(output := model(batch[0])[:, 0], F.mse_loss(output, batch[1]))

    def build_metrics(self):
        kinds = {"spearman": torchmetrics.SpearmanCorrCoef, "pearson": torchmetrics.PearsonCorrCoef}
        return {name: kind() for name, kind in kinds.items()}


@pytest.fixture
def job(toy_job):
    train = {"steps": 6, "batch_size": 8, "micro_batch_size": 1, "exact": True, "precision": "fp32"}
    return toy_job | {"task": f"{__name__}:Line", "train": train, "optimizer": {"lr": 0.2}}


@pytest.mark.parametrize("count", [3, 8])
def test_metrics_that_are_no_sums_see_each_sample_once_on_any_workers(job, train_on, count):
    alone = raytrain_jobs.train(job)
    task = build_task(job | {"seed": 5})
    (x, y), line = task.data.collate([*map(task.data.scoring_samples("val").load, range(7))]), weights(alone.run)
    output = x[:, 0] * line["weight"][0] + line["bias"]
    expected = {"spearman": stats.spearmanr(output, y)[0], "pearson": stats.pearsonr(output, y)[0]}
    assert alone.metrics == pytest.approx(expected | {"loss": F.mse_loss(output, y).item()}, rel=1e-4)
    assert status(train_on(count, job))["last"]["metrics"] == alone.metrics
    assert raytrain_jobs.eval(alone.run, weights="last").metrics == alone.metrics


def test_the_detector_scores_the_same_on_one_and_two_workers(tiny_job, train_on):
    overrides = ("train.exact=true", "train.steps=16")
    alone = raytrain_jobs.train(tiny_job("detector"), *overrides)
    assert 0 < alone.metrics["map"] < 1
    assert status(train_on(2, tiny_job("detector"), *overrides))["last"]["metrics"] == alone.metrics
    assert alone.previews[0].stat().st_size > 100


class Sums(extend.DatasetTask):
    """Samples of any length, and no metric but the loss."""

    ragged = True

    def dataset(self, split):
        return [Pair(torch.ones(length), torch.tensor(2.0 * length)) for length in range(1, 9)]

    def build_model(self, first_start):
        return torch.nn.Linear(1, 1, bias=False)

    def step(self, model, batch):
        output = torch.stack([model(x[:, None]).sum() for x in batch[0]])
        return extend.StepResult(output, F.mse_loss(output, torch.stack(batch[1])))


class ByName(Line):
    def dataset(self, split):
        return [Pair(*sample) for sample in super().dataset(split)]

    def step(self, model, batch):
        return super().step(model, (batch.x, batch.y))


@pytest.mark.slow
def test_ragged_samples_and_named_tuples_train(job):
    overrides = ("train.micro_batch_size=4", "run.loader_processes=1")
    run = raytrain_jobs.train(job, f"task={__name__}:Sums", "train.steps=80", *overrides).run
    assert weights(run)["weight"].item() == pytest.approx(2, abs=0.05)
    named = raytrain_jobs.train(job, f"task={__name__}:ByName", "name=named", *overrides)
    assert named.metrics == raytrain_jobs.train(job, "name=plain", *overrides).metrics


class Stacked(Sums):
    ragged = False


class Loader(Line):
    def dataset(self, split):
        return DataLoader(super().dataset(split))


class BareLoss(Line):
    def step(self, model, batch):
        return super().step(model, batch).loss


class WrongInputs(Line):
    def metric_inputs(self, output, batch):
        return (output,)


@pytest.mark.parametrize(
    ("task", "sentence"),
    [
        ("Stacked", "cannot be stacked.*set `ragged = True`"),
        ("Loader", r"dataset\('.*'\) gives a DataLoader; return a Dataset"),
        ("BareLoss", r"return StepResult\(output, loss\)"),
        ("WrongInputs", "metrics refuse the sample val-0"),
    ],
)
def test_mistakes_are_explained(job, task, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(job, f"task={__name__}:{task}", "train.micro_batch_size=4")


def test_the_code_of_the_training_logic_is_sent_with_a_job(tmp_path):
    from raytrain_jobs.commands.code_packaging import code_files

    for name in "abcde":
        (tmp_path / f"logic_{name}.py").write_text("")
    job = {
        "optimizer": {"factory": "logic_a:f"},
        "train": {"callbacks": ["logic_b:C", {"factory": "logic_c:C"}], "sample_weights": "logic_d:f"},
        "tune": {"space": {"schedule": {"choice": [{"factory": "logic_e:f"}]}}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        own = {name for name in code_files(job) if Path(name).parent == Path()}
    assert own == {f"logic_{name}.py" for name in "abcde"}
