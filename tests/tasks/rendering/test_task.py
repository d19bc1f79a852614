import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.rendering.demo import BALLS
from tests.person import balls_at
from tests.support import TINY_JOBS, history, weights


@pytest.fixture(scope="module")
def scene(tiny_data, tmp_path_factory):
    """A trained scene whose data has since been deleted."""
    folder = tmp_path_factory.mktemp("scene")
    job = TINY_JOBS["rendering"](str(shutil.copytree(tiny_data("rendering"), folder / "data")))
    overrides = ("train.steps=200", "model.resolution=16", "model.growth=[[60, 28]]", "optimizer.lr=0.15")
    result = raytrain_jobs.train(job, *overrides, "loss.distortion=0.01", "run.workers=0", f"run.storage={folder}")
    shutil.rmtree(folder / "data")
    return result


def distance_from(balls, points):
    return np.abs(np.min([np.linalg.norm(points - centre, axis=1) - radius for centre, radius, _ in balls], axis=0))


def test_the_grid_grew_and_keeps_values_only_near_surfaces(scene):
    stored = weights(scene.run)
    assert stored["field.active"].numel() > 28**3
    assert len(stored["field.colours"]) - 1 == stored["field.active"].sum() < 0.7 * stored["field.active"].numel()
    assert stored["field.occupied"].sum() < stored["field.active"].sum()


def test_statistics_reach_tensorboard(scene):
    tags = EventAccumulator(str(scene.run / "logs" / "tensorboard")).Reload().Tags()
    assert {"train/rays", "val/val/r_0"} <= set(tags["images"])
    assert {"train/img_loss", "train/reg_loss", "val/img_loss", "val/ssim"} <= set(tags["scalars"])


def test_predict_needs_only_cameras(scene, tiny_data, tmp_path):
    data = tiny_data("rendering")
    cameras = shutil.copy(data / "transforms_val.json", tmp_path)
    files = raytrain_jobs.predict(scene.run, cameras, "model.chunk=100", out=tmp_path / "out").files
    assert [file.name for file in files] == ["r_0.png", "r_1.png"]
    scores = []
    for file in files:
        truth = Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), Image.open(data / "val" / file.name))
        scores.append(-10 * np.log10(np.mean((np.array(Image.open(file)) / 255 - np.array(truth)[..., :3] / 255) ** 2)))
    assert np.mean(scores) == pytest.approx(scene.metrics["psnr"], abs=0.05)


def test_cameras_of_another_size_without_names(scene, tiny_data, tmp_path):
    listed = json.loads((tiny_data("rendering") / "transforms_val.json").read_text())
    frames = [{"transform_matrix": frame["transform_matrix"]} for frame in listed["frames"]]
    (tmp_path / "wide.json").write_text(json.dumps(listed | {"w": 640, "h": 320, "frames": frames}))
    wide = raytrain_jobs.predict(scene.run, tmp_path / "wide.json", out=tmp_path / "wide").files
    square = raytrain_jobs.predict(
        scene.run, tiny_data("rendering") / "transforms_val.json", out=tmp_path / "square"
    ).files
    assert wide[1].name == "0001.png"
    np.testing.assert_allclose(*(np.array(Image.open(files[1]), int) for files in (wide, square)), atol=1)


def test_orbit_and_mesh_of_a_scene(scene, tmp_path):
    main(["predict", str(scene.run), "model.chunk=500", "--orbit", "--out", str(tmp_path)])
    with Image.open(tmp_path / "orbit.gif") as orbit:
        assert (orbit.n_frames, orbit.size) == (36, (32, 32))
        assert 0.1 < (np.array(orbit.convert("L")) < 220).mean() < 0.6
    main(["export", str(scene.run), "model.mesh_voxel=0.04", "--format", "mesh", "--out", str(tmp_path / "a.ply")])
    mesh = trimesh.load(tmp_path / "a.ply")
    assert np.median(distance_from(BALLS, mesh.vertices)) < 0.1
    assert mesh.volume > 0.3  # negative if the faces pointed inwards
    with pytest.raises(InputError, match="format is 'onnx', which a rendering run does not have; use mesh"):
        raytrain_jobs.export(scene.run, format="onnx", out=tmp_path / "a.onnx")


@pytest.mark.slow
def test_orbit_meshes_and_pictures_of_a_person(tiny_job, tmp_path):
    run = raytrain_jobs.train(tiny_job("body"), "train.steps=60", "data.boundary_band=0").run
    scored = raytrain_jobs.eval(run)
    assert scored.metrics["ssim_range2"] > scored.metrics["ssim"]
    assert sorted(path.stem for path in scored.scores_file.parent.glob("*.png")) == [
        f"frame0000_view000{n}" for n in (1, 3, 5)
    ]
    with Image.open(raytrain_jobs.predict(run, out=tmp_path, orbit=True).files[0]) as orbit:
        assert orbit.n_frames == 36
    files = raytrain_jobs.export(run, "model.mesh_voxel=0.05", format="mesh", out=tmp_path / "meshes").files
    last = trimesh.load(files[2]).vertices
    assert len(files) == 3
    assert np.mean(distance_from(balls_at(2)[0], last)) < np.mean(distance_from(balls_at(0)[0], last))


def test_nerf_adds_its_coarse_loss(tiny_job):
    run = raytrain_jobs.train(tiny_job("nerf")).run
    ((_, total),), ((_, fine),), ((_, coarse),) = (
        history(run, "train", name) for name in ("loss", "img_loss", "img_loss0")
    )
    assert total == pytest.approx(fine + coarse)
    assert fine != coarse


@pytest.mark.parametrize("name", ["rendering", "nerf", "body"])
def test_rays_that_hit_nothing_show_the_background(tiny_job, name):
    task = build_task(read_job(tiny_job(name)))
    task = resolve_job(task)
    model, batch = (
        task.training.build_model(first_start=True),
        task.data.collate([task.data.training_samples().load(0)]),
    )
    result = task.training.step(model, batch | {"directions": -batch["directions"]})
    result.loss.backward()
    assert (result.output["rgb_map"] == model.background).all()
    assert all(p.grad is None or not p.grad.any() for p in model.parameters())


def test_cameras_that_face_away_get_a_warning(tiny_job, tiny_data, tmp_path, capsys):
    data = shutil.copytree(tiny_data("rendering"), tmp_path / "data")
    for path in data.glob("transforms_*.json"):
        content = json.loads(path.read_text())
        for frame in content["frames"]:
            frame["transform_matrix"] = (
                torch.tensor(frame["transform_matrix"]) * torch.tensor([1, -1, -1, 1])
            ).tolist()
        path.write_text(json.dumps(content))
    raytrain_jobs.train(tiny_job("rendering"), f"data.root={data}")
    assert "no better than a blank image. The usual causes are camera axes" in capsys.readouterr().err


def test_a_focal_length_without_a_size_is_that_of_the_stored_images(tiny_job, tiny_data, tmp_path):
    run, by_angle = (
        raytrain_jobs.train(tiny_job("rendering"), "data.scale=0.5").run,
        tiny_data("rendering") / "transforms_val.json",
    )
    listed = json.loads(by_angle.read_text())
    (tmp_path / "focal.json").write_text(
        json.dumps({"fl_x": 16 / np.tan(listed.pop("camera_angle_x") / 2), "cx": 16} | listed)
    )
    files = [
        raytrain_jobs.predict(run, file, out=tmp_path / file.stem).files[0]
        for file in (by_angle, tmp_path / "focal.json")
    ]
    np.testing.assert_allclose(*(np.array(Image.open(file), int) for file in files), atol=1)


@pytest.mark.slow
def test_an_orbit_replaces_only_an_orbit(scene, tmp_path):
    for _ in range(2):
        raytrain_jobs.predict(scene.run, out=tmp_path, orbit=True)
    Image.new("P", (4, 4)).save(tmp_path / "orbit.gif")
    with pytest.raises(InputError, match="is not an earlier prediction"):
        raytrain_jobs.predict(scene.run, out=tmp_path, orbit=True)


def test_supersampling_changes_edges_and_moves_nothing(scene, tiny_data, tmp_path):
    cameras = tiny_data("rendering") / "transforms_val.json"
    files = [
        raytrain_jobs.predict(scene.run, cameras, f"model.supersampling={n}", out=tmp_path / str(n)).files
        for n in (1, 3)
    ]
    plain, smooth = (np.array(Image.open(of_run[0]), float) for of_run in files)
    assert 0 < np.abs(plain - smooth).mean() < np.abs(plain - np.roll(smooth, 1, axis=1)).mean() / 2
    assert np.abs(np.diff(smooth, axis=1)).max() < np.abs(np.diff(plain, axis=1)).max()
