"""What users' tasks do that the built-in ones do not."""

import errno
import subprocess

import pytest
import requests
import torch
from PIL import Image, UnidentifiedImageError
from torch import nn

import raytrain_jobs
from raytrain_jobs import InputError, RunError, extend
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.runtime.faults import is_lost_machine
from tests.support import COMMAND, assert_same_weights, clean_environment, history, status, train_until, weights, write
from tests.toy import Network, ToyTask

HERE = "tests.engine.test_own_tasks"


def own(name):
    return f"task={HERE}:{name}"


def negative_mae(job):
    def loss(density, blocks, points):
        parts = dict.fromkeys(("mae", "lr", "gradient_norm"), density.new_tensor(-7.0))
        return {"loss": (density - blocks).abs().mean(), **parts}

    return loss


def test_a_loss_part_does_not_replace_the_metric_of_its_name(tiny_job):
    result = raytrain_jobs.train(tiny_job("counting"), f"loss.factory={HERE}:negative_mae")
    rows = raytrain_jobs.eval(result.run).scores_file.read_text().splitlines()[1:]
    mae = sum(abs(float(row.split(",")[1]) - float(row.split(",")[2])) for row in rows) / len(rows)
    assert (result.best_metrics["mae"], result.best_metrics["mae_loss"]) == (pytest.approx(mae), -7)
    for split, name in [("train_epoch", "mae"), ("train", "lr"), ("train", "gradient_norm")]:
        assert history(result.run, split, name)[-1][1] >= 0
        assert history(result.run, split, f"{name}_loss")[-1][1] == -7


class Thawing(ToyTask):
    """The body trains from step 5 on, and the head's weight only until step 8."""

    def build_model(self, first_start):
        (model := super().build_model(first_start)).body.requires_grad_(False)
        return model

    def adapt(self, model, step):
        if step == 4:
            model.body.requires_grad_(True)
        if step == 8:
            model.head.weight.requires_grad_(False)


def test_adapt_may_freeze_and_unfreeze_and_the_run_resumes_exactly(toy_job, train_on):
    def until(steps):
        return weights(raytrain_jobs.train(toy_job, *overrides, f"name=to-{steps}", f"train.steps={steps}").run)

    overrides = (own("Thawing"), "schedule={name: constant}", "train.exact=true")
    at_1, at_4, at_8, at_12 = map(until, (1, 4, 8, 12))
    assert torch.equal(at_1["body.0.weight"], at_4["body.0.weight"])
    assert (at_8["body.0.weight"] - at_4["body.0.weight"]).abs().mean() > 0.01
    assert not torch.equal(at_4["head.weight"], at_8["head.weight"])
    assert torch.equal(at_8["head.weight"], at_12["head.weight"])

    overrides += ("train.ema=0.9",)
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    for step in (4, 6, 9):
        train_until(step, toy_job, *overrides)
    assert_same_weights(raytrain_jobs.train(toy_job, *overrides).run, unbroken)
    assert_same_weights(train_on(2, toy_job, *overrides), unbroken)
    assert_same_weights(train_on(2, toy_job, *overrides, "train.exact=false", "name=ddp"), unbroken, 1e-4)


class Tied(ToyTask):
    def build_model(self, first_start):
        model = super().build_model(first_start)
        model.same_head = model.head
        return model


def test_the_moving_average_moves_tied_weights_once(toy_job):
    untied = weights(raytrain_jobs.train(toy_job, "train.ema=0.9", "name=untied").run)
    tied = weights(raytrain_jobs.train(toy_job, "train.ema=0.9", own("Tied")).run)
    assert torch.equal(tied["head.weight"], untied["head.weight"])
    assert torch.equal(tied["same_head.weight"], untied["head.weight"])


class MaskedNetwork(Network):
    def __init__(self, dropout):
        super().__init__(dropout)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))

    def forward(self, inputs):
        return super().forward(inputs * self.mask.softmax(dim=1)[0, 0])


class Masked(ToyTask):
    def build_model(self, first_start):
        return MaskedNetwork(self.job.model.dropout)


@pytest.mark.parametrize("ema", ["none", 0.9])
def test_a_constant_infinite_buffer_is_no_overflow(toy_job, ema):
    plain = raytrain_jobs.train(toy_job, f"train.ema={ema}", "name=plain")
    train_until(6, toy_job, f"train.ema={ema}", own("Masked"))
    masked = raytrain_jobs.train(toy_job, f"train.ema={ema}", own("Masked"))
    assert masked.metrics == plain.metrics
    assert torch.equal(weights(masked.run)["mask"], nn.Transformer.generate_square_subsequent_mask(3))


class MeanOfSamples(ToyTask):
    def tally(self, output, batch):
        return {"squares": (output - batch["y"]).double().square(), "count": torch.tensor(len(output))}

    def summarise(self, totals):
        return extend.Summary({"mse": float(totals["squares"].mean())})


class SumOfSamples(MeanOfSamples):
    def summarise(self, totals):
        return extend.Summary({"mse": float(totals["squares"].sum() / totals["count"])})


class ByClass(ToyTask):
    """As many sums as a micro-batch has samples."""

    def tally(self, output, batch):
        sums = super().tally(output, batch)
        return sums | {"squares": sums["squares"].repeat(self.job.micro_batch_size)}

    def summarise(self, totals):
        return extend.Summary({"mse": float(totals["squares"].mean() / totals["count"])})


@pytest.mark.parametrize("size", [2, 4])
def test_a_tally_by_sample_is_refused_where_adding_it_up_is_wrong(toy_job, size):
    def mse(task):
        return raytrain_jobs.train(toy_job, task, f"train.micro_batch_size={size}", fresh=True).metrics["mse"]

    with pytest.raises(InputError, match=r"a value for each sample under 'squares'.*return sums and counts"):
        mse(own("MeanOfSamples"))
    assert mse(own("SumOfSamples")) == pytest.approx(mse("seed=0")) == mse(own("ByClass"))


class Linear(MeanOfSamples):
    def build_model(self, first_start):
        return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))

    def parameter_groups(self, model):
        return {"body": model.parameters()}


def test_a_tally_by_sample_is_found_with_micro_batches_of_one(toy_job):
    with pytest.raises(InputError, match="a value for each sample"):
        raytrain_jobs.train(toy_job, own("Linear"), "train.micro_batch_size=1")


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


def broken_augmentation(job):
    def augment(sample):
        raise Unpicklable("the crop", "too large")

    return augment


@pytest.mark.slow
def test_a_fault_in_a_loader_process_ends_the_command(tiny_job, tmp_path):
    job = tiny_job("segmentation")
    job["data"]["augment"] = {"factory": f"{HERE}:broken_augmentation"}
    command = [*COMMAND, "train", write(tmp_path / "job.yaml", dump_yaml(job)), "run.loader_processes=2"]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "Unpicklable: the crop is too large (at test_own_tasks.py, line" in result.stderr
    assert "while loading the sample train-0" in result.stderr
    assert "in augment" in (tmp_path / "runs/segmentation/logs/train.log").read_text()


class Unsendable(ToyTask):
    def collate(self, samples):
        return super().collate(samples) | {"meta": lambda: None}


@pytest.mark.timeout(60)
def test_a_batch_that_a_loader_process_cannot_send_is_named(toy_job):
    with pytest.raises(InputError, match=r"cannot be sent from a loader process.*run\.loader_processes=0"):
        raytrain_jobs.train(toy_job, own("Unsendable"), "run.loader_processes=1")
    assert raytrain_jobs.train(toy_job, own("Unsendable"), "run.loader_processes=0").step == 12


def test_only_faults_of_the_network_count_as_a_lost_machine():
    lasting = [UnidentifiedImageError("?"), OSError("image file is truncated"), IsADirectoryError(errno.EISDIR, "?")]
    assert not any(map(is_lost_machine, [*lasting, OSError(errno.EIO, "?"), OSError(errno.ENAMETOOLONG, "?")]))
    with pytest.raises(OSError) as refused:
        requests.get("http://127.0.0.1:9", timeout=5)
    assert all(map(is_lost_machine, [refused.value, TimeoutError(), OSError(errno.ESTALE, "?")]))


class Unreadable(ToyTask):
    def training_samples(self):
        def load(index):
            with (self.root / "attempts").open("a") as file:
                file.write("x")
            raise OSError("image file is truncated")

        return extend.Samples(super().training_samples().names, load)


@pytest.mark.slow
def test_an_unreadable_file_in_a_users_loader_is_not_retried(ray_cluster, toy_job, tmp_path):
    with pytest.raises(RunError, match=r"OSError: image file is truncated .* while loading the sample sample-"):
        raytrain_jobs.train(toy_job, own("Unreadable"), "run.workers=1")
    assert (tmp_path / "attempts").read_text() == "x"
    assert len(status(tmp_path / "runs/toy")["starts"]) == 1


class Keeping(ToyTask):
    """Keeps parts of its job, and fails in `resolve` once it has set what its samples need."""

    def __init__(self, job):
        super().__init__(job)
        self.settings, self.offset = job.train, None

    def resolve(self):
        self.offset = 1
        if self.job.seed == 7:
            raise InputError("The seed is unlucky.")

    def scoring_samples(self, split):
        samples = super().scoring_samples(split)
        return extend.Samples(samples.names, lambda index: samples.load(index + self.offset))

    def summarise(self, totals):
        return extend.Summary(super().summarise(totals).metrics | {"settled": float(self.settings.precision != "auto")})


def test_check_shows_the_fault_that_stopped_resolve(toy_job):
    assert [fault.message for fault in raytrain_jobs.check(toy_job, own("Keeping"), "seed=7").faults] == [
        "The seed is unlucky."
    ]


def test_a_task_that_keeps_its_job_sees_the_settled_precision(toy_job):
    assert raytrain_jobs.train(toy_job, own("Keeping"), "train.precision=auto").metrics["settled"] == 1


class Probing(ToyTask, extend.ImageTask):
    def build_model(self, first_start):
        (model := super().build_model(first_start)).rare.sum().backward()
        model.zero_grad()
        return model

    def predict_image(self, model, image):
        return {"height": image.shape[1]}


def test_a_model_that_is_built_with_a_backward_pass_predicts(toy_job, tmp_path):
    Image.new("RGB", (5, 3)).save(tmp_path / "a.png")
    raytrain_jobs.predict(raytrain_jobs.train(toy_job, own("Probing")).run, tmp_path / "a.png", out=tmp_path / "out")
    assert (tmp_path / "out/predictions.csv").read_text().split() == ["image,height", "a.png,3"]


@pytest.mark.parametrize(
    ("said", "is_retried"),
    [
        ("CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: unknown error", True),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: device-side assert triggered", False),
        ("The decoder met an unknown error", False),
    ],
)
def test_a_failed_gpu_counts_as_a_lost_machine_and_a_faulty_kernel_does_not(said, is_retried):
    assert is_lost_machine(RuntimeError(said)) == is_retried
