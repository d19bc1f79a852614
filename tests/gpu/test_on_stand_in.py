"""The package's CUDA branches, on the stand-in. A function that takes no fixture runs in the stand-in's process."""

import io
import json
import shutil
import sys
from collections import Counter
from contextlib import contextmanager, redirect_stderr
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
import trimesh
from PIL import Image

import raytrain_jobs
from benchmarks.gpu.__main__ import main as gpu_benchmark
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.capacity import measure_capacity
from raytrain_jobs.engine.kernels import training_kernels
from raytrain_jobs.engine.loop import _Loop
from raytrain_jobs.tasks.rendering.cameras import rays_to_ndc
from raytrain_jobs.tasks.rendering.fields.body import _lattice_of
from raytrain_jobs.tasks.rendering.views import Pose
from raytrain_jobs.tasks.segmentation.training import SegmentationTraining
from tests.engine.test_capacity import MIB, hungry
from tests.gpu.stand_in import gpu, stand_in
from tests.gpu.stand_in.device import CUDA, TOTAL_BYTES
from tests.support import TINY_JOBS, assert_same_weights, history, save_image, save_tiff, slow, status, train_until
from tests.toy import ToyTask

ON_CPU = ("run.gpu=false", "run.cpus=1")
NDC = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -0.5], [0, 0, 1, 0]]


@pytest.fixture
def gpu_job(tiny_job):
    """A tiny job, with one micro-batch a step."""

    def job(name, *overrides):
        values = tiny_job(name)
        whole = f"train.batch_size={values['train']['micro_batch_size']}"
        return read_job(values, ["run.gpu=true", whole, *overrides])

    return job


def train(job, *overrides):
    return raytrain_jobs.train(job, *overrides).run


def misuse(kind):
    ones, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        copied, done = torch.ones(2).to("cuda", non_blocking=True), side.record_event()
    if kind == "record_stream":
        torch.cuda.current_stream().wait_event(done)
    mistakes = {
        "same device": lambda: ones + torch.ones(2),
        "numpy": ones.numpy,
        "generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        "before its copy": copied.sum,
        "record_stream": copied.sum,
    }
    mistakes[kind]()


@pytest.mark.parametrize("kind", ["same device", "numpy", "generator", "before its copy", "record_stream"])
def test_the_stand_in_refuses_what_goes_wrong_on_cuda(on_stand_in, kind):
    with pytest.raises((RuntimeError, TypeError), match=kind):
        on_stand_in(misuse, kind)


LEFT_OUT = ("moved", "detector", "shards", "windows")
"""Two have no predictor, and two have the model of `vit_linear`."""


def input_for(job, out):
    root = Path(job["data"]["root"])
    if (stack := root / "images/0.tif").exists():  # `load` takes one slice
        save_tiff(out / "slice.tif", tifffile.imread(stack)[0], planarconfig="separate")
        return out / "slice.tif"
    if job["task"] != "rendering":
        return next(path for path in sorted(root.rglob("*.*")) if path.suffix in (".png", ".jpg"))
    return {"camera_angle_x": 0.69, "transform_matrix": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]]}


def whole_life(job, steps, out):
    """Returns the run, its scores, a prediction, and where TF32 was used after training."""
    train_until(steps - 2, job, f"train.steps={steps}")
    run = train(job, f"train.steps={steps}", "run.loader_processes=1")
    source = input_for(job, out)
    gpu.reset_counts()
    scores, result = raytrain_jobs.eval(run, "run.cpus=1").metrics, raytrain_jobs.load(run)(source)
    if isinstance(source, dict):
        (file := out / "cameras.json").write_text(json.dumps(source | {"frames": [source]}))
        source = file
    files = raytrain_jobs.predict(run, source, "run.cpus=1", out=out / "predicted").files
    assert all(file.stat().st_size for file in files) and files
    return run, scores, result, set(gpu.tf32)


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
@pytest.mark.parametrize("name", [name for name in TINY_JOBS if name not in LEFT_OUT])
def test_it_trains_resumes_scores_and_predicts(on_stand_in, gpu_job, tmp_path, name, precision):
    # Splats have one precision, and gsplat's kernels need a real GPU.
    own = ["model.rasterizer=torch", "model.exposure=true"] if name == "splats" else [f"train.precision={precision}"]
    job = gpu_job(name, *own, "run.log_every=1", "train.ema=0.5")
    steps = 6 if precision == "bf16" or job["task"] == "rendering" else 8  # the scaler needs some to settle
    run, scores, result, tf32_after_training = on_stand_in(whole_life, job, steps, tmp_path)
    assert status(run)["environment"]["processor"] == "stand-in"
    assert [start["step"] for start in status(run)["starts"]] == [0, steps - 2]
    assert tf32_after_training == set()

    (first, loss), *_ = history(run, "train", "loss")
    still = ("name=cpu", "run.gpu=false", "train.precision=fp32", "optimizer.lr=1e-12", f"train.steps={first}")
    assert loss == pytest.approx(history(train(job, *still), "train", "loss")[-1][1], rel=0.05)
    # TF32 would leave the scores of the CPU by far more than this.
    on_cpu = raytrain_jobs.eval(run, *ON_CPU).metrics
    assert scores == pytest.approx(on_cpu, rel=1e-5, abs=1e-7)
    assert status(run)["best"]["metrics"] == pytest.approx(on_cpu, rel=1e-5, abs=1e-7)
    for key, expected in raytrain_jobs.load(run, *ON_CPU)(input_for(job, tmp_path)).items():
        assert result[key] == (expected if key == "class" else pytest.approx(expected, rel=1e-4, abs=1e-5))


def resumed(job):
    train_until(5, job)
    return train(job)


def test_an_own_optimiser_and_torchmetrics_follow_the_device(on_stand_in, gpu_job):
    job = gpu_job("moved", "run.log_every=1")
    run, on_cpu = on_stand_in(resumed, job), train(job, "name=cpu", "run.gpu=false")
    assert status(run)["environment"]["processor"] == "stand-in"
    assert dict(history(run, "train", "loss")) == pytest.approx(dict(history(on_cpu, "train", "loss")), rel=0.05)
    assert status(run)["best"]["metrics"] == pytest.approx(raytrain_jobs.eval(run, *ON_CPU).metrics, rel=1e-5)


def exported(run, format, out, *overrides):
    (file,) = raytrain_jobs.export(run, "run.cpus=1", *overrides, format=format, out=out).files
    return file


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
@pytest.mark.parametrize("name", ["rendering", "nerf", "body"])
def test_a_mesh_is_that_of_the_cpu(on_stand_in, gpu_job, tmp_path, name, precision):
    run = on_stand_in(train, gpu_job(name, f"train.precision={precision}", "train.steps=2"))
    coarse = ("model.mesh_voxel=0.2", "model.mesh_density=0.03")
    found = on_stand_in(exported, run, "mesh", tmp_path / "gpu.ply", *coarse)
    expected = exported(run, "mesh", tmp_path / "cpu.ply", *coarse, "run.gpu=false")
    np.testing.assert_allclose(*(trimesh.load(file, process=False).vertices for file in (found, expected)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("name", "key"), [("segmentation", "probabilities"), ("counting", "density")])
def test_an_onnx_graph_gives_the_predictions_of_the_cpu(on_stand_in, gpu_job, tmp_path, name, precision, key):
    onnxruntime, job = pytest.importorskip("onnxruntime"), gpu_job(name, f"train.precision={precision}")
    run, image = on_stand_in(train, job), np.array(Image.open(input_for(job, tmp_path)))
    graph = on_stand_in(exported, run, "onnx", tmp_path)
    (found,) = onnxruntime.InferenceSession(graph).run([key], {"image": image[None]})
    np.testing.assert_allclose(found[0], raytrain_jobs.load(run, *ON_CPU)(image)[key], atol=1e-4)


def syncs_by_step(job):
    """With the places that used TF32, and the bytes that the steps after the first copied."""
    step, syncs, copied = _Loop.step, [], Counter()

    def counted(loop, batches):
        waits, copied_bytes = gpu.waits.copy(), gpu.copied_bytes.copy()
        signals = step(loop, batches)
        syncs.append((gpu.waits - waits).total())
        copied.update(gpu.copied_bytes - copied_bytes if len(syncs) > 1 else {})
        return signals

    with patch.object(_Loop, "step", counted):
        train(job)
    return syncs, set(gpu.tf32), copied


@pytest.mark.parametrize(
    ("name", "overrides", "syncs"),
    [
        ("segmentation", ["train.batch_size=4", "loss.dice=1", "loss.class_weights=[1,2,1,1]"], 1),
        ("segmentation", ["train.precision=fp16", "optimizer={name: sgd}", "loss={cross_entropy: 0.001}"], 1),
        ("counting", ["train.exact=true"], 1),
        ("counting", ["model.head=zip"], 1),
        ("nerf", ["data.box=[[-1,-1,-1],[1,1,1]]", "data.near=0", f"data.warp={NDC}"], 1),
        # How many samples lie in occupied space, how many of those get light, and how many of those show.
        ("rendering", ["loss.distortion=0.01"], 1 + 3),
        ("body", ["data.frames=[0,0]", "model.skip_empty=false"], 1),
        ("body", ["data.frames=[0,0]"], 1 + 1),  # how many samples lie near the body
    ],
)
def test_a_step_waits_once_and_for_each_size_that_a_field_must_know(on_stand_in, gpu_job, name, overrides, syncs):
    busy = ("train.steps=3", "train.ema=0.9", "train.clip_norm=1", "run.loader_processes=1")
    found, tf32_places, _ = on_stand_in(syncs_by_step, gpu_job(name, *busy, *overrides))
    assert found[1] == syncs
    assert not [place for place in tf32_places if place.partition(".py")[0].endswith(("cameras", "views", "losses"))]
    assert tf32_places or name == "rendering"  # the networks do get it, and the grid has none


def test_a_new_pose_costs_one_more_wait(on_stand_in, gpu_job):
    found, _, _ = on_stand_in(syncs_by_step, gpu_job("body", "model.skip_empty=false", "model.voxel_size=0.061"))
    assert set(found[1:-1]) == {1, 2}


def geometry_in_a_step(matrix, points):
    pose = Pose(0, points, matrix[:3, :3], matrix[:3, 3])
    with training_kernels(CUDA, exact=False), torch.autocast("cuda", torch.bfloat16):
        matrix, points = matrix.to(CUDA), points.to(CUDA)
        results = (pose.to_body(points), *rays_to_ndc(matrix, points, points.flip(0)))
        with torch.autocast("cuda", enabled=False):
            return [result.cpu() for result in results], (points @ matrix[:3, :3]).cpu()


def test_geometry_has_all_of_float32_where_other_products_do_not(on_stand_in):
    draws = torch.rand(104, 4, generator=torch.Generator().manual_seed(0))
    matrix, points = draws[:4] + torch.eye(4), draws[4:, :3] + 1
    found, other_product = on_stand_in(geometry_in_a_step, matrix, points)
    expected = [(points - matrix[:3, 3]) @ matrix[:3, :3], *rays_to_ndc(matrix, points, points.flip(0))]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (other_product - points @ matrix[:3, :3]).abs().max() > 1e-4


def switches_around(job, switch):
    backends = torch.backends

    def switches():
        precisions = (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
        return *precisions, backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    if switch == "older":
        torch.set_float32_matmul_precision("high")
    else:
        backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    try:
        before, run = switches(), train(job, "train.steps=1")
        gpu.reset_counts()
        raytrain_jobs.eval(run, "run.cpus=1")
        return before, switches(), gpu.tf32.total()
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_the_callers_tf32_reaches_no_score_and_is_left_as_it_was(on_stand_in, toy_job, switch):
    before, after, rounded = on_stand_in(switches_around, read_job(toy_job, ["run.gpu=true"]), switch)
    assert (after, rounded) == (before, 0)


def test_copies_overlap_with_compute_only_with_loader_processes(on_stand_in, gpu_job):
    job, a_batch = gpu_job("segmentation", "train.steps=4"), 2 * 48 * 48 * (3 + 2)
    *_, in_line = on_stand_in(syncs_by_step, job)
    *_, ahead = on_stand_in(syncs_by_step, read_job(job, ["name=ahead", "run.loader_processes=2"]))
    assert (in_line["overlapped"], in_line["in line"] // a_batch) == (0, 3)
    assert (ahead["overlapped"], ahead["in line"] // a_batch) == (2 * a_batch, 0)  # the first step fetched two
    assert_same_weights(*(Path(job["run"]["storage"], name) for name in ("ahead", "segmentation")))


def copied_with_free_bytes(job, free):
    with patch("raytrain_jobs.engine.loading.free_gpu_bytes", lambda device: free):
        return syncs_by_step(job)[2].total()


def with_a_mask_and_two_lenses(root, copy):
    content = json.loads((shutil.copytree(root, copy) / "transforms_train.json").read_text())
    save_image(copy / "mask.png", np.tri(32, dtype=np.uint8) * 255)
    content["frames"][3]["mask_path"] = "mask.png"
    content["frames"][5] |= {"k1": 0.1, "fl_x": 40}
    (copy / "transforms_train.json").write_text(json.dumps(content))
    return copy


@pytest.mark.parametrize("name", ["nerf", "body"])
def test_rays_that_stay_on_the_device_train_to_the_same_bits(on_stand_in, gpu_job, tmp_path, name):
    job = gpu_job(name, "train.steps=4", "run.loader_processes=1")
    if name == "nerf":
        job["data"]["root"] = str(with_a_mask_and_two_lenses(job["data"]["root"], tmp_path / "data"))
    streamed = on_stand_in(copied_with_free_bytes, job | {"name": "streamed"}, 200_000)
    resident = on_stand_in(copied_with_free_bytes, job | {"name": "resident"}, TOTAL_BYTES)
    assert_same_weights(tmp_path / "runs/streamed", tmp_path / "runs/resident")
    # Two integers in place of nine floats, for the rays of two steps. A new pose's lattice is copied only once.
    assert streamed - resident >= 2 * 128 * (9 * 4 - 2 * 8)


def scored_in_batches(run):
    infer, sizes = SegmentationTraining.infer, []

    def watched(self, model, images):
        sizes.append(len(images))
        return infer(self, model, images)

    with patch.object(SegmentationTraining, "infer", watched):
        result = raytrain_jobs.eval(run, "run.loader_processes=2", "run.cpus=1", split="train")
    return result, sizes, gpu.waits["engine/transfers.py:to_host"], gpu.copied_bytes["overlapped"]


def test_scoring_loads_ahead_and_goes_in_batches_with_the_scores_of_single_samples(on_stand_in, tiny_job, tmp_path):
    job = tiny_job("segmentation")
    root = shutil.copytree(job["data"]["root"], tmp_path / "data")
    for file in root.glob("*/train/train-001.png"):
        Image.open(file).crop((0, 0, 64, 80)).save(file)
    # Three of these images have the pixels of two micro-batches.
    run = train(job, f"data.root={root}", "train.micro_batch_size=4", "data.augment.crop=60", "train.steps=4")
    expected = raytrain_jobs.eval(run, *ON_CPU, split="train")
    rows = expected.scores_file.read_text()
    found, sizes, waits, overlapped = on_stand_in(scored_in_batches, run)
    assert (sizes, waits) == ([3, 1] * 6, 6)
    assert overlapped == (23 * 96 * 96 + 64 * 80) * (3 + 2)
    assert (found.scores_file.read_text(), found.worst) == (rows, expected.worst)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-6)


class Watched(ToyTask):
    """Notes in each backward pass whether torch would only warn. The file `unordered` adds an operation that must."""

    def step(self, model, batch):
        result = super().step(model, batch)
        if result.loss.requires_grad:
            result.loss.register_hook(self.in_backward)
        return result

    def in_backward(self, gradient):
        with (self.root / "modes").open("a") as file:
            file.write("warn " if torch.is_deterministic_algorithms_warn_only_enabled() else "strict ")
        if (self.root / "unordered").exists():
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def train_and_listen(job, *overrides):
    with redirect_stderr(io.StringIO()) as said:
        return train(job, *overrides), said.getvalue()


def test_exact_mode_is_strict_until_an_operation_has_no_deterministic_kernel(on_stand_in, toy_job, tmp_path):
    job = read_job(toy_job, [f"task={__name__}:Watched", "run.gpu=true", "train.exact=true", "train.steps=2"])
    strict = on_stand_in(train, job)
    assert (tmp_path / "modes").read_text() == "strict " * 4
    (tmp_path / "modes").rename(tmp_path / "unordered")
    lenient, said = on_stand_in(train_and_listen, job, "name=lenient")
    assert (tmp_path / "modes").read_text() == "strict " + "warn " * 4
    assert "train.exact cannot hold: put_" in said
    assert_same_weights(lenient, strict)


def capacity_with(job, micro_batch_size, mib):
    torch.cuda.set_per_process_memory_fraction((gpu.used_bytes + mib * MIB) / TOTAL_BYTES)
    return measure_capacity(hungry(job, micro_batch_size), CUDA), gpu.used_bytes


@pytest.mark.parametrize(("own", "mib", "largest"), [(4, 50, 12), (4, 100, 24), (12, 14, 3), (2, 3, None)])
def test_the_largest_micro_batch_is_found_by_trying(on_stand_in, toy_job, own, mib, largest):
    found, held_by_others = on_stand_in(capacity_with, toy_job, own, mib)
    assert (found.largest_micro_batch_size, found.is_estimate) == (largest, False)
    if own * 4 < mib:
        assert found.peak_memory_bytes - held_by_others == pytest.approx(own * 4 * MIB, rel=0.05)
    else:
        assert (found.peak_memory_bytes, found.step_seconds) == (None, None)


@cache
def prototype(file):
    module = ModuleType(file.stem)
    exec(compile(file.read_text(), file, "exec"), vars(module))  # an import would write bytecode into the shared folder
    return module


@contextmanager
def without_streams(file):
    _lattice_of.cache_clear()  # the two stand-ins do not know each other's tensors
    with prototype(file).pretend_gpu():
        yield
    _lattice_of.cache_clear()


@pytest.mark.parametrize("name", ["segmentation", "counting", "rendering", "nerf", "body"])
def test_training_needs_no_streams_events_or_pinned_memory(on_stand_in, gpu_job, shared, name):
    if not (file := shared / "tools/pretend_gpu.py").exists():
        pytest.skip(f"{file} is missing")
    job = gpu_job(name, "train.steps=2", "run.log_every=1")
    run = on_stand_in(train, job, device=partial(without_streams, file))
    on_cpu = train(job, "name=cpu", "run.gpu=false")
    assert status(run)["environment"]["processor"] == "stand-in"
    assert history(run, "train", "loss")[0] == pytest.approx(history(on_cpu, "train", "loss")[0], rel=0.02)


def short_benchmark(out):
    """The stand-in has no compiler, and its tensors cannot go through DDP."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(sys.modules, "ray", None)
        patches.setattr(torch, "compile", lambda model: model)
        return gpu_benchmark(["--short", "--out", str(out), "--skip", "two-ranks/ddp"], stand_in)


@pytest.mark.slow
@pytest.mark.long
def test_the_short_form_of_the_gpu_benchmark_passes_without_ray(on_stand_in, tmp_path):
    code = on_stand_in(short_benchmark, tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    cases = {case["name"]: case for case in result["cases"]}
    assert (code, [case for case in cases.values() if case["state"] != "passed"]) == (0, [])
    kinds = Counter(name.partition("/")[0] for name in cases)
    assert kinds == {"train": 7, "resume": 2, "splats": 1, "out-of-memory": 1, "speed": 2, "two-ranks": 1, "compile": 1}
    assert cases["speed/grid"]["ratio"] > 0
