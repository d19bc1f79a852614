import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.config.text_files import dump_yaml, parse_yaml
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.space import check_space
from tests.support import REPOSITORY

JOB = """\
task: segmentation
data:
  root: café
model: {backbone: resnet18, pretrained: false}
optimizer: {lr: 1.0e-2}
train:
  epochs: 3
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content=JOB, *overrides):
        (tmp_path / "mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return build_task(read_job("mine.yaml", overrides)).job

    return load


def test_defaults_names_and_paths(load, tmp_path):
    job = load()
    assert (job.name, job.data.root, job.run.storage) == ("mine", str(tmp_path / "café"), str(tmp_path / "runs"))
    assert (job.optimizer.name, job.optimizer.lr, job.optimizer.weight_decay) == ("sgd", 0.01, 1e-4)
    assert load(JOB, "optimizer.name=adam").optimizer.weight_decay == 0


def test_overrides(load):
    job = load(JOB, "train.steps=1e3", "run.workers=[1, 2]", "data.augment.flip=0", "name=007", "train.ema=none")
    assert (job.train.steps, job.train.epochs, job.run.workers) == (1000, None, [1, 2])
    assert (job.data.augment.flip, job.name, job.train.ema) == (0, "007", None)
    assert load(JOB + "name: 2026-01-31\n").name == "2026-01-31"


@pytest.mark.parametrize(("batch", "micro"), [(32, 4), (6, 3), (7, 1), (2, 2)])
def test_the_default_micro_batch_ignores_the_workers(load, batch, micro):
    assert {load(JOB, f"train.batch_size={batch}", f"run.workers={n}").micro_batch_size for n in (0, 1, 2)} == {micro}


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.encode("cp1252"),
        JOB.replace("\n", "\r\n"),
        JOB.rstrip(),
        JOB.replace("  ", "\u00a0\u00a0"),
        f"---\n# a note\n\n{JOB}loss:\nrun:\n",
        JOB.replace("false", "No").replace("1.0e-2", "'1e-2'"),
    ],
)
def test_a_file_as_people_save_it_is_the_same_job(load, content):
    assert load(content) == load()


@pytest.mark.parametrize(
    ("override", "sentence"),
    [
        ("train.epoch=5", "train.epoch (set to 5) is not a job key; did you mean train.epochs?"),
        ("lr=0.1", "lr (set to 0.1) is not a job key; did you mean optimizer.lr?"),
        ("train.batch_size=many", "train.batch_size is 'many', but must be a whole number."),
        ("train.batch_size=true", "train.batch_size is True, but must be a whole number."),
        ("optimizer.lr=-1", "optimizer.lr is -1, but must be greater than 0."),
        ("optimizer.lr=.nan", "optimizer.lr is nan, but must be a finite number."),
        ("optimizer.name=lion", "optimizer.name is 'lion'; use one of 'sgd', 'adam', 'adamw', 'radam', 'custom'."),
        ("optimizer.eps=0.1", "optimizer.eps is 0.1, but does not apply to this optimizer.name"),
        ("schedule.name=multi_step", "schedule.milestones is missing; add it"),
        ("run.gpu=2", "run.gpu is 2, but must be true or false or 'auto'."),
        ("run.workers=[0, 2]", "run.workers[0] is 0, but must be greater than or equal to 1."),
        (
            "run.workers=[3, 2]",
            "run.workers is [3, 2], but must be a whole number or a pair [lowest, highest] or 'auto'.",
        ),
        ("run.checkpoint_every=soon", "must be a whole number or a time such as 30s, 10m or 2h."),
        ("train.micro_batch_size=3", "train.micro_batch_size is 3, which does not divide train.batch_size (8); try 2."),
        (
            "optimizer.group_lr.neck=0.1",
            "optimizer.group_lr.neck is no group that this job trains; use body, head, cls.",
        ),
        ("loss.focal_gamma=3", "loss.focal_gamma is 3.0, but has no effect while loss.focal is 0; remove it."),
        ("model.backbone=resnet19", "model.backbone is 'resnet19', which timm does not have; try resnet"),
        ("schedule.min_lr=1", "schedule.min_lr is 1.0, above optimizer.lr (0.01); lower it."),
        ("schedule={unit: epoch, warmup: 2}", "schedule.warmup_lr is 0, at which the whole first epoch"),
        ("name=../up", "name is '../up'; use a short folder name"),
        ("task=segmentaton", "task is 'segmentaton'; use one of "),
        ("task=no.such:Task", "task is 'no.such:Task', which cannot be imported"),
        ("train=5", "train is 5, but must be a section of keys."),
        ("train.epochs.more=5", "train.epochs.more cannot be set, because train.epochs is 3"),
        ("train.epochs", "'train.epochs' is not an override; write key=value"),
    ],
)
def test_a_mistake_gets_one_sentence(load, override, sentence):
    with pytest.raises(InputError) as caught:
        load(JOB, override)
    assert sentence in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "sentence"),
    [
        (JOB + "  steps: 5\n", "train.steps is 5 and train.epochs is 3; keep one of them"),
        (JOB + "train: {}\n", r"mine.yaml, line 8, is not valid YAML \(found duplicate key"),
        (JOB.replace("  epochs", "\tepochs"), "line 7.*indent with spaces"),
        ("task: !!python/object/apply:os.getcwd []", "is not valid YAML"),
        ("", "is not a job file"),
        (b"\x89PNG\0\0", "is not a text file"),
        ("task: segmentation", "data.root is missing"),
    ],
)
def test_a_bad_file_is_explained(load, content, sentence):
    with pytest.raises(InputError, match=sentence):
        load(content)


@pytest.mark.parametrize(
    ("override", "sentence"),
    [
        ("data.root=/no/such/folder", "data.root is /no/such/folder, which is not a folder"),
        ("run.workers=3", "run.workers is 3, but .* gives 2 micro-batches a step; use at most 2 workers"),
        ("run.previews=[nobody]", "run.previews has 'nobody', which is no validation sample"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(toy_job, tmp_path, override, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(toy_job, override)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("jobs/*/*.yaml")), ids=lambda path: path.name)
def test_the_ready_jobs_load_and_survive_being_stored(path):
    job = build_task(read_job(path)).job
    assert path.parent.name in (job.task, "custom")
    if job.tune.space:
        check_space(job, read_job(path))
    assert build_task(parse_yaml(dump_yaml(job.model_dump()), "stored")).job == job
