import copy
import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from plyfile import PlyData
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.loop import _Loop
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.rendering.demo import BALLS, FIELD_OF_VIEW
from tests.support import TINY_JOBS, history, save_image, weights, write
from tests.tasks.rendering import captures, dense_splats
from tests.tasks.rendering.test_task import distance_from

QUICK = ("train.batch_size=1", "train.steps=150")


@pytest.fixture(scope="module")
def scene(tiny_data, tmp_path_factory):
    """A trained scene whose data has since been deleted."""
    folder = tmp_path_factory.mktemp("scene")
    job = TINY_JOBS["splats"](str(shutil.copytree(tiny_data("rendering"), folder / "data")))
    overrides = ("train.steps=300", "train.batch_size=1", "model.sh_degree=2", "run.log_every=1", "run.cpus=1")
    result = raytrain_jobs.train(job, *overrides, "run.workers=0", f"run.storage={folder}")
    shutil.rmtree(folder / "data")
    return result


def changed_copy(root, out, change):
    """`change` gets each training frame and its image, and may return other pixels."""
    shutil.copytree(root, out)
    listed = json.loads((out / "transforms_train.json").read_text())
    for number, frame in enumerate(listed["frames"]):
        pixels = np.array(Image.open(path := out / f"{frame['file_path']}.png"))
        change(number, frame, pixels)
        save_image(path, pixels)
    return write(out / "transforms_train.json", listed).parent


def test_the_count_grows_to_the_budget_and_no_further(scene):
    counts = [count for _, count in history(scene.run, "train", "gaussians")]
    assert (counts[0], counts[-1], len(weights(scene.run)["means"])) == (200, 400, 400)
    assert counts == sorted(counts)


def test_the_optimisers_state_follows_the_gaussians(tiny_job, monkeypatch):
    adapt, found = _Loop.adapt_model, []

    def moments(loop):
        turns = loop.state.model.rotations
        return turns.detach().clone(), copy.deepcopy(loop.state.optimizer.state[turns])

    def watched(loop):
        before = moments(loop)
        adapt(loop)
        found.extend([(before, moments(loop))] * (loop.progress.step == 3))

    monkeypatch.setattr(_Loop, "adapt_model", watched)
    raytrain_jobs.train(tiny_job("splats"))
    (((turns, old), (new_turns, new)),) = found
    same = (new_turns[:, None] == turns).all(2)
    source = same.int().argmax(1)
    is_single = same.sum(0)[source] == 1
    assert len(new_turns) > len(turns) > is_single.sum() > 30
    for slot in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(new[slot][is_single], old[slot][source[is_single]])
        assert new[slot][is_single].any()
        assert not new[slot][~is_single].any()
    assert new["step"] == 3


def test_another_library_draws_the_exported_file_as_we_do(scene, tiny_data, tmp_path):
    (file,) = raytrain_jobs.export(scene.run, format="splats", out=tmp_path).files
    rows = PlyData.read(file)["vertex"].data
    assert {rows.dtype[name].str for name in rows.dtype.names} == {"<f4"}

    def columns(prefix):
        return torch.tensor(np.stack([rows[name] for name in rows.dtype.names if name.startswith(prefix)], axis=1))

    entry = json.loads((tiny_data("rendering") / "transforms_val.json").read_text())["frames"][0]
    focal, pose = 16 / np.tan(FIELD_OF_VIEW / 2), np.linalg.inv(entry["transform_matrix"] @ captures.TO_OPENCV)
    sums, opacity, _ = dense_splats.rasterization(
        *(columns(("x", "y", "z")), columns("rot"), columns("scale").exp(), columns("opacity")[:, 0].sigmoid()),
        torch.cat([columns("f_dc")[:, None], columns("f_rest").view(-1, 3, 8).mT], dim=1),
        *(torch.tensor(np.array([m])).float() for m in (pose, [[focal, 0, 16], [0, focal, 16], [0, 0, 1]])),
        *(32, 32),
        **{"eps2d": 0.3, "near_plane": 0.01, "sh_degree": 2, "rasterize_mode": "classic", "render_mode": "RGB+D"},
    )
    ours = raytrain_jobs.load(scene.run, "run.cpus=1")(entry | {"camera_angle_x": FIELD_OF_VIEW})
    np.testing.assert_allclose(ours["image"], 255 * (sums[0, ..., :3] + 1 - opacity[0]).clamp(0, 1), atol=1)
    np.testing.assert_allclose(ours["depth"], sums[0, ..., 3], atol=0.02)
    assert ours["image"].std() > 20

    (small,) = raytrain_jobs.export(scene.run, format="splats", out=tmp_path / "a.splat").files
    packed = np.fromfile(small, [("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("turn", "u1", 4)])
    packed, order = packed[np.lexsort(packed["mean"].T)], np.lexsort(columns(("x", "y", "z")).numpy().T)
    rgba = torch.cat([0.5 + 0.282095 * columns("f_dc"), columns("opacity").sigmoid()], dim=1).clamp(0, 1)
    np.testing.assert_allclose(packed["scale"], columns("scale").exp()[order], rtol=1e-5)
    np.testing.assert_allclose(packed["rgba"] / 255, rgba[order], atol=0.003)
    np.testing.assert_allclose(packed["turn"] / 128 - 1, columns("rot")[order], atol=0.008)
    with pytest.raises(InputError, match=r"give a \.ply file"):
        raytrain_jobs.export(scene.run, format="splats", out=tmp_path / "a.obj")


def test_a_mesh_and_an_orbit_come_from_splats_too(scene, tmp_path):
    coarse = ("model.mesh_voxel=0.05", "run.cpus=1")
    mesh = trimesh.load(raytrain_jobs.export(scene.run, *coarse, format="mesh", out=tmp_path / "a.ply").files[0])
    assert np.median(distance_from(BALLS, mesh.vertices)) < 0.1
    assert mesh.volume > 0.3  # negative if the faces pointed inwards
    (orbit,) = raytrain_jobs.predict(scene.run, None, "run.cpus=1", out=tmp_path, orbit=True).files
    assert 0.1 < (np.array(Image.open(orbit).convert("L")) < 220).mean() < 0.6


@pytest.mark.slow
def test_any_units_and_any_origin_learn_the_same_and_export_where_they_are(tiny_job, tiny_data, tmp_path):
    data, far = shutil.copytree(tiny_data("rendering"), tmp_path / "far"), np.array([4e9, -2e9, 3e8])
    for path in data.glob("*.json"):
        listed = json.loads(path.read_text())
        for frame in listed["frames"]:
            pose = np.array(frame["transform_matrix"])
            pose[:3, 3] = 1000 * pose[:3, 3] + far
            frame["transform_matrix"] = pose.tolist()
        write(path, listed)
    plain = raytrain_jobs.train(tiny_job("splats"), *QUICK)
    moved = raytrain_jobs.train(tiny_job("splats"), *QUICK, "name=far", f"data.root={data}")
    assert moved.metrics["psnr"] == pytest.approx(plain.metrics["psnr"], abs=1)
    rows = PlyData.read(raytrain_jobs.export(moved.run, format="splats", out=tmp_path).files[0])["vertex"]
    assert np.median(distance_from(BALLS, (np.column_stack([rows[axis] for axis in "xyz"]) - far) / 1000)) < 0.2
    with pytest.raises(InputError, match="would round coordinates"):
        raytrain_jobs.export(moved.run, format="splats", out=tmp_path / "a.splat")


@pytest.mark.slow
def test_exposures_take_up_the_brightness_of_each_view(tiny_job, tiny_data, tmp_path):
    def dim(number, frame, pixels):
        gains[frame["file_path"]] = gain = (0.55, 1.0, 0.8)[number % 3]
        pixels[..., :3] = gain * pixels[..., :3]

    gains = {}
    job = read_job(tiny_job("splats"), [f"data.root={changed_copy(tiny_data('rendering'), tmp_path / 'dim', dim)}"])
    # The default rate is for a slow drift over thousands of views.
    variants = (["name=off"], ["name=on", "model.exposure=true", "optimizer.group_lr.exposures=0.005"])
    runs = [raytrain_jobs.train(job, "train.steps=125", *overrides).run for overrides in variants]
    without, with_them = (history(run, "train", "l1")[-1][1] for run in runs)
    assert with_them < 0.85 * without
    learned = weights(runs[1])["exposures"].mean((1, 2))
    assert np.corrcoef(learned, [gains[name] for name in sorted(gains)])[0, 1] > 0.9


def test_masked_pixels_teach_nothing(tiny_job, tiny_data, tmp_path):
    def trained(name, colour):
        def cover(number, frame, pixels):
            pixels[10:20, 10:20], frame["mask_path"] = (colour, 0, 0, 255), "../mask.png"

        root = changed_copy(tiny_data("rendering"), tmp_path / name, cover)
        return weights(raytrain_jobs.train(tiny_job("splats"), f"data.root={root}", f"name={name}").run)

    save_image(tmp_path / "mask.png", np.pad(np.zeros((10, 10), np.uint8), (10, 12), constant_values=255))
    torch.testing.assert_close(trained("dark", 0), trained("red", 255), rtol=0, atol=0)


@pytest.mark.slow
def test_random_backgrounds_make_opaque_what_has_the_backgrounds_colour(tiny_job, tiny_data, tmp_path):
    root = changed_copy(tiny_data("rendering"), tmp_path / "white", lambda _, __, pixels: pixels[..., :3].fill(255))
    listed, alpha = json.loads((root / "transforms_train.json").read_text()), Image.open(root / "train/r_0.png")
    errors = []
    for on in (False, True):
        overrides = (f"data.root={root}", f"model.random_background={on}", f"name={on}")
        model = raytrain_jobs.load(raytrain_jobs.train(tiny_job("splats"), *QUICK, *overrides).run, "run.cpus=1")
        errors += [abs(model(listed | listed["frames"][0])["opacity"] - np.array(alpha)[..., 3] / 255).mean()]
    assert errors[1] < 0.03 < errors[0]


def first_gaussians(root, *overrides):
    job = read_job({"task": "rendering", "data": {"root": str(root)}, "model": {"name": "splats"}}, overrides)
    task = resolve_job(build_task(job))
    model = task.training.build_model(first_start=True).requires_grad_(False)
    return task.job.model.start, (model.means * model.unit).numpy(), 255 * (0.5 + 0.282095 * model.colours.numpy())


@pytest.mark.parametrize("layout", ["colmap", "nerfstudio"])
def test_the_start_is_at_the_datas_points_in_their_colours(tmp_path, layout):
    points = np.column_stack([np.random.RandomState(0).uniform(-1, 1, (30, 3)), np.arange(90).reshape(30, 3)])
    if layout == "colmap":
        captures.write_images(tmp_path, 6)
        captures.write_colmap(tmp_path / "sparse/0", captures.ring())
        lines = [f"{n} {x} {y} {z} {r:.0f} {g:.0f} {b:.0f} 0.5 1 1\n" for n, (x, y, z, r, g, b) in enumerate(points)]
        file = write(tmp_path / "sparse/0/points3D.txt", "".join(lines))
    else:
        captures.write_transforms(tmp_path, ply_file_path="sparse_pc.ply")
        trimesh.PointCloud(points[:, :3], points[:, 3:].astype(np.uint8)).export(file := tmp_path / "sparse_pc.ply")
    start, means, colours = first_gaussians(tmp_path)
    assert start == "points"
    np.testing.assert_allclose(np.hstack([means, colours])[colours[:, 0].argsort()], points, atol=1e-3)
    assert len(first_gaussians(tmp_path, "data.box=[[0,-2,-2],[2,2,2]]")[1]) == (points[:, 0] > 0).sum()
    assert len(first_gaussians(tmp_path, "model.budget=7")[1]) == 7
    file.write_bytes(file.read_bytes()[:-9] + b" x" if layout == "nerfstudio" else b"1 a b c")
    with pytest.raises(InputError, match=f"Cannot read.*{file.name}"):
        first_gaussians(tmp_path, "model.start=points")
    assert layout == "colmap" or first_gaussians(tmp_path, "model.budget=10")[0] == "random"


def test_without_points_the_start_is_in_the_hull_or_else_at_random(tiny_data, tmp_path):
    start, means, _ = first_gaussians(tiny_data("rendering"), "model.budget=2000")
    outside = np.min([np.linalg.norm(means - centre, axis=1) - radius for centre, radius, _ in BALLS], axis=0)
    assert (start, len(means)) == ("hull", 1000)
    assert np.percentile(outside, 95) < 0.2
    assert first_gaussians(captures.write_transforms(tmp_path), "model.budget=100")[0] == "random"
    for start in ("points", "hull"):
        with pytest.raises(InputError, match=f"model.start is {start}, but .* has no .*; set model.start=auto"):
            first_gaussians(tmp_path, f"model.start={start}")


def test_fine_tuning_starts_from_the_same_picture(scene, tiny_job):
    still = ("optimizer.lr=1e-12", "train.steps=1", "model.sh_degree=3", f"model.init_from={scene.run}")
    assert raytrain_jobs.train(tiny_job("splats"), *still).metrics == pytest.approx(scene.metrics, rel=1e-3)
    with pytest.raises(InputError, match=r"has 400 Gaussians; raise model\.budget"):
        raytrain_jobs.train(tiny_job("splats"), *still, "model.budget=300", "name=small")


SETTINGS = """model.noise=0 model.means_decay=1 model.dilation=0.1 model.antialias=true model.densify_every=2
model.densify_until=0.2 model.start=random model.rasterizer=torch loss.ssim=0 loss.opacity=0.1 loss.scale=1
data.near=3.9 data.background=black optimizer.lr=0.002 optimizer.group_lr.scales=0.001 optimizer.group_lr.means=0.01
loss.factory=tests.tasks.rendering.test_splats:squares"""


def squares(job):
    return lambda colours, truth: (colours - truth)[:, :3].square().mean()


@pytest.mark.slow
def test_every_setting_changes_what_is_learned(tiny_job):
    def learned(number, *overrides):
        run = raytrain_jobs.train(tiny_job("splats"), "train.batch_size=1", f"name=run{number}", *overrides).run
        return float(weights(run)["means"].double().sum())

    sums = [learned(number, setting) for number, setting in enumerate(["seed=0", *SETTINGS.split()])]
    assert len(set(sums)) == len(sums)
    assert learned("again") == sums[0]


@pytest.mark.parametrize(
    ("name", "overrides", "sentence"),
    [
        ("splats", "loss.distortion=0.1", "loss.distortion is 0.1, but has no effect on splats"),
        ("splats", "data.views_per_micro_batch=1", "has no effect on splats"),
        ("splats", "train.precision=bf16", "splats are drawn in fp32"),
        ("splats", "model.rasterizer=gsplat", "does not run on cpu; set it to auto"),
        ("splats", "model.rasterizer=gsplat train.exact=true", "adds in no fixed order"),
        ("splats", "optimizer.group_lr.exposures=1", "is no group that this job trains"),
        ("splats", "data.box=[[9,9,9],[10,10,10]]", "no place to start from; correct data.box"),
        ("rendering", "loss.ssim=0.5", "has no effect unless model.name is splats"),
    ],
)
def test_what_cannot_take_effect_is_refused(tiny_job, name, overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(tiny_job(name), *overrides.split())


@pytest.mark.parametrize(
    ("overrides", "model", "batch_size"),
    [
        ("seed=1", "splats", 4),
        ("model.name=splats", "splats", 4),
        ("run.workers=6 train.steps=9", "splats", 6),
        ("model.budget=500 train.batch_size=2", "splats", 2),
        ("model.resolution=32", "grid", 4096),
        ("train.batch_size=512", "grid", 512),
        ("optimizer.lr=0.3", "grid", 4096),
        ("loss.distortion=0.1", "grid", 4096),
        ("model.name=nerf", "nerf", 4096),
    ],
)
def test_init_suggests_splats_unless_it_is_given_a_key_of_a_field(tiny_data, tmp_path, overrides, model, batch_size):
    written = raytrain_jobs.init("rendering", tiny_data("rendering"), *overrides.split(), out=tmp_path / "job.yaml").job
    job = build_task(read_job(written)).job
    assert (job.model.name, job.train.batch_size) == (model, batch_size)
    assert build_task({"task": "rendering", "data": {"root": "a"}}).job.model.name == "grid"


def test_one_frame_of_a_person_is_a_scene_for_splats(tiny_data, tmp_path, capsys):
    overrides = ("model.name=splats", "data.frames=[0,0]", "model.budget=200", f"run.storage={tmp_path}")
    job = raytrain_jobs.init("rendering", tiny_data("body"), *overrides, out=tmp_path / "job.yaml").job
    metrics = raytrain_jobs.train(job, "run.workers=0", "run.cpus=1", "train.steps=20").metrics
    assert metrics["psnr"] > metrics["blank_psnr"] + 3
    raytrain_jobs.check(job, "train.batch_size=1024")
    assert "for splats counts whole views" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["opacities", "harmonics", "means"])
def test_weights_whose_shapes_disagree_never_reach_the_kernels(scene, tmp_path, name):
    with safe_open(file := scene.run / "weights/best.safetensors", "pt") as stored:
        save_file(
            (tensors := load_file(file)) | {name: tensors[name][:10]}, tmp_path / "a.safetensors", stored.metadata()
        )
    with pytest.raises(InputError, match="do not go together"):
        raytrain_jobs.load(tmp_path / "a.safetensors")


@pytest.mark.parametrize("every", [6, 7])
def test_an_interval_that_leaves_no_densification_is_said(tiny_job, capsys, every):
    run = raytrain_jobs.train(tiny_job("splats"), f"model.densify_every={every}").run
    is_said = "so there is none" in capsys.readouterr().err
    assert is_said == (len(weights(run)["means"]) == 200) == (every == 7)
