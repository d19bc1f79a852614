"""`load`, `predict` and ONNX export."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.vision import onnx
from tests.support import save_image, write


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
            return {"count": image.float().mean(dim=(1, 2, 3)) + torch.compiler.is_exporting()}

    graph = Treacherous().eval()
    with pytest.raises(RunError, match="its count differs from PyTorch's"):
        onnx._check(graph, onnx._export(graph, {}))
