"""`load`, `predict` and ONNX export."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import uuid

import numpy as np
import onnxruntime
import pytest
import torch
import trimesh
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.cli import main
from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.inference import onnx
from tests.support import COMMAND, save_image, wait_for, weights, write


def test_load_needs_one_file_and_neither_ray_nor_data(tiny_job, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data("body"), tmp_path / "data")
    run = raytrain_jobs.train(tiny_job("body"), f"data.root={data}", "train.steps=2").run
    camera = {
        "camera_angle_x": 0.7,
        "transform_matrix": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]],
        "frame": 2,
    }
    (picture,) = raytrain_jobs.predict(
        run, write(tmp_path / "cameras.json", {"frames": [camera]}), out=tmp_path / "out"
    ).files
    shutil.move(run / "weights/best.safetensors", tmp_path / "alone.safetensors")
    shutil.rmtree(data)
    script = (
        f"import sys, numpy, raytrain_jobs; view = raytrain_jobs.load('alone.safetensors')({camera});"
        "numpy.save('view', view['image']); sys.exit('ray' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert np.array(Image.open(picture)).any()
    assert abs(np.load(tmp_path / "view.npy").astype(int) - Image.open(picture)).max() <= 1


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [("segmentation", "images/val/val-000.png", "mask"), ("counting", "images/val-000.png", "count")],
)
def test_a_predictor_takes_paths_pictures_and_arrays(trained, tiny_data, tmp_path, name, file, key):
    predictor, path = raytrain_jobs.load(trained(name)), tiny_data(name) / file
    (written,) = raytrain_jobs.predict(trained(name), path, out=tmp_path).files
    expected = np.array(Image.open(written)) if key == "mask" else float(written.read_text().split(",")[-1])
    for source in (path, str(path), Image.open(path), np.array(Image.open(path))):
        assert predictor(source)[key] == pytest.approx(expected, abs=2e-3)
    with pytest.raises(InputError, match="uint8 array"):
        predictor(np.zeros((3, 8, 8)))


def test_predict_keeps_equal_stems_apart_and_goes_on_past_a_bad_file(trained, tmp_path):
    names = ["=a.png", "b.jpg", "b.png", "day/a.png", "night/a.png"]
    for name in names:
        save_image(tmp_path / "in" / name, np.zeros((32, 32, 3), np.uint8))
    write(tmp_path / "in/broken.png", "")
    masks = raytrain_jobs.predict(trained("segmentation"), tmp_path / "in", out=tmp_path / "masks")
    assert [str(path.relative_to(masks.out)) for path in masks.files] == [
        "=a.png",
        "b.jpg.png",
        "b.png.png",
        "day/a.png",
        "night/a.png",
    ]
    assert masks.unreadable == ["broken.png"]
    (table,) = raytrain_jobs.predict(trained("custom"), tmp_path / "in", out=tmp_path / "classes").files
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["image"] for row in rows] == ["'=a.png", *names[1:]]
    assert rows[0]["class"] in ("red", "green")
    raytrain_jobs.predict(trained("custom"), tmp_path / "in/day", out=tmp_path / "classes")
    assert [row["image"] for row in csv.DictReader(table.read_text().splitlines())] == ["'=a.png", "a.png", *names[1:]]
    with pytest.raises(InputError, match="No image could be read"):
        raytrain_jobs.predict(trained("segmentation"), tmp_path / "in/broken.png", out=tmp_path / "masks")


def test_probabilities_are_averaged_over_flips_and_scales(trained, tiny_data, tmp_path):
    run, path = trained("segmentation"), tiny_data("segmentation") / "images/val/val-000.png"
    plain, pixels = raytrain_jobs.load(run), np.array(Image.open(path))
    expected = (plain(pixels)["probabilities"] + plain(pixels[:, ::-1].copy())["probabilities"][..., ::-1]) / 2
    raytrain_jobs.predict(run, path, "model.flip=true", out=tmp_path, probabilities=True)
    np.testing.assert_allclose(np.load(tmp_path / "probabilities/val-000.npy"), expected, atol=1e-3)
    small, both = (
        raytrain_jobs.load(run, f"model.scales={scales}")(pixels)["probabilities"] for scales in ([0.5], [0.5, 1])
    )
    assert abs(small - plain(pixels)["probabilities"]).max() > 0.01
    np.testing.assert_allclose(both, (small + plain(pixels)["probabilities"]) / 2, atol=1e-5)


@pytest.mark.parametrize("name", ["segmentation", "counting"])
@pytest.mark.slow
def test_onnx_alone_gives_the_predictions_at_any_size(trained, tmp_path, name):
    (file,) = raytrain_jobs.export(trained(name), format="onnx", out=tmp_path / "model.onnx").files
    session, predictor = onnxruntime.InferenceSession(file), raytrain_jobs.load(trained(name))
    key = "probabilities" if name == "segmentation" else "count"
    for shape in [(1, 17, 40, 3), (2, 96, 96, 3), (1, 250, 65, 3)]:
        images = np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)
        np.testing.assert_allclose(
            session.run([key], {"image": images})[0], [predictor(image)[key] for image in images], atol=2e-3, rtol=1e-3
        )
    if name == "segmentation":
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [f"class {n}" for n in range(4)]
    assert b"site-packages" not in file.read_bytes()


def test_an_export_that_differs_from_pytorch_is_not_written(tmp_path):
    class Treacherous(torch.nn.Module):
        def forward(self, image):
            return image.mean(dim=(1, 2, 3)) + torch.compiler.is_exporting()

    graph = onnx._Graph(Treacherous(), lambda count: {"count": count}, ImageDataSection(root=".")).eval()
    with pytest.raises(RunError, match="its count differs from PyTorch's"):
        onnx._check(graph, onnx._export(graph, {}))


@pytest.mark.slow
def test_sigterm_keeps_the_counts_so_far(trained, tmp_path):
    for number in range(6):
        save_image(tmp_path / f"in/{number}.png", np.zeros((32, 32, 3), np.uint8))
    os.mkfifo(tmp_path / "in/6.png")  # opening it waits for ever
    command = [*COMMAND, "predict", trained("counting"), tmp_path / "in", "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for((tmp_path / "out/overlays/5.png").exists)
            process.terminate()
            assert (process.wait(60), "Traceback" in process.stderr.read()) == (130, False)
        finally:
            process.kill()
    rows = csv.DictReader((tmp_path / "out/counts.csv").read_text().splitlines())
    assert [row["image"] for row in rows] == [f"{number}.png" for number in range(6)]


def test_new_masks_do_not_keep_the_probabilities_of_earlier_ones(trained, tiny_data, tmp_path, capsys):
    images = tiny_data("segmentation") / "images/val"
    raytrain_jobs.predict(trained("segmentation"), images, out=tmp_path, probabilities=True)
    np.save(tmp_path / "probabilities/val-001.npy", [1, 2, 3])  # a user's own
    for name in ("val-000.png", "val-001.png"):
        raytrain_jobs.predict(trained("segmentation"), images / name, "model.flip=true", out=tmp_path)
    assert sorted(path.name for path in (tmp_path / "probabilities").iterdir()) == ["val-001.npy", "val-002.npy"]
    assert re.search("(?s)are removed with the masks.*are not of these masks, and stay", capsys.readouterr().err)


def test_a_mesh_is_written_in_the_format_of_its_extension(trained, tmp_path):
    def export(name):
        (file,) = raytrain_jobs.export(trained("rendering"), *coarse, format="mesh", out=tmp_path / name).files
        return file

    coarse = ("model.mesh_voxel=0.2", "model.mesh_density=0.01")
    expected = trimesh.load(export("scene.ply"))
    for name in ("scene.glb", "scene.gltf", "scene.OBJ", "scene.stl", "scene.off"):
        assert export(name) == tmp_path / name
        mesh = trimesh.load(tmp_path / name, force="mesh")
        assert (len(mesh.faces), mesh.area) == (len(expected.faces), pytest.approx(expected.area, rel=1e-4))
    assert (tmp_path / "scene.glb").read_bytes().startswith(b"glTF")
    assert len(list(tmp_path.iterdir())) == 6
    (tmp_path / "earlier.glb").mkdir()
    assert [export(name) for name in ("v1.2", "earlier.glb")] == [
        tmp_path / f"{n}/mesh.ply" for n in ("v1.2", "earlier.glb")
    ]


TRIPWIRE = """
import pathlib, sys, torch
pathlib.Path(__file__).with_suffix(".imported").touch()
print("tripwire", file=sys.stderr)

def make(job):
    return torch.nn.Conv2d(3, 4, 1)
"""


@pytest.mark.parametrize(
    ("key", "name"),
    [("model.factory", "{}:make"), ("model.factory", "{}.make"), ("task", "{}:Task"), ("loss.factory", "{}:make")],
)
def test_code_that_weights_name_is_said_before_it_runs_or_refused(trained, tiny_data, tmp_path, capsys, key, name):
    module, run = f"tripwire_{uuid.uuid4().hex}", shutil.copytree(trained("segmentation"), tmp_path / "run")
    write(tmp_path / f"{module}.py", TRIPWIRE)
    with safe_open(file := run / "weights/best.safetensors", "pt") as stream:
        metadata = stream.metadata()
    job = json.loads(metadata["job"])
    job["run"]["code"], section = [str(tmp_path)], key.partition(".")[0]
    job[section] = name.format(module) if key == "task" else {"factory": name.format(module)}
    save_file(weights(run, "best"), file, metadata | {"job": json.dumps(job)})
    image, out = tiny_data("segmentation") / "images/val/val-000.png", str(tmp_path / "out")
    commands = [["eval", run], ["predict", file, image, "--out", out], ["export", file, "--format=onnx", "--out", out]]
    if key == "loss.factory":  # which only scoring calls
        assert raytrain_jobs.load(file, refuse_code=True)(image)["mask"].shape == (96, 96)
        del commands[1:]
    else:
        with pytest.raises(InputError, match=f"names Python code: {key} '{module}"):
            raytrain_jobs.load(file, refuse_code=True)
    for command in commands:
        with pytest.raises(SystemExit, match="2"):
            main([*map(str, command), "--refuse-code"])
        assert f"names Python code: {key} '{module}" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.imported"))

    with pytest.raises(SystemExit):  # the weights are not those of that code
        main(["eval", str(run)])
    assert re.search(rf"(?s)Importing the Python code .*{key} '{module}.*\ntripwire", capsys.readouterr().err)
