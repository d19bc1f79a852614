import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_jobs import InputError
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.rendering.formats.people import load_pickled
from raytrain_jobs.tasks.rendering.masks import read_silhouette
from raytrain_jobs.tasks.rendering.pixels import load_picture

POSE = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 3], [0, 0, 0, 1]]


def resolved(root, model="grid", **data):
    task = build_task({"task": "rendering", "data": {"root": str(root), **data}, "model": {"name": model}})
    return resolve_job(task)


def blank_psnr(task, split):
    samples, background = task.data.scoring_samples(split), float(task.job.data.background == "white")
    views = [samples.load(index) for index in range(len(samples.names))]
    return np.mean([-10 * (view["colours"][view["scored"]] - background).square().mean().log10() for view in views])


def test_real_blender_scene(shared):
    task = resolved(shared / "data/lego", scale=0.5)
    assert [len(task.data.scoring_samples(split).names) for split in ("train", "val", "test")] == [100, 4, 10]
    assert (task.job.data.box, task.job.data.near) == ([[-1.5] * 3, [1.5] * 3], 2)
    images = [Image.open(path) for path in (shared / "data/lego/test").iterdir()]
    on_white = [Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).reduce(2) for image in images]
    expected = np.mean([-10 * np.log10(np.mean((np.array(image)[..., :3] / 255 - 1) ** 2)) for image in on_white])
    assert blank_psnr(task, "test") == pytest.approx(expected, abs=0.02)


def test_real_capture_warns_of_missing_images(shared, caplog):
    task = resolved(shared / "data/fox")
    assert (len(task.data.training_samples().names), len(task.data.scoring_samples("val").names)) == (43, 7)
    assert "lists 17 images that are missing" in caplog.text
    assert task.data.records("val")[0].camera.lens.distortion[0] == 0.0578421


def test_a_figure_in_the_zju_mocap_layout(shared):
    task = resolved(shared / "data/cesium_man/walk", "neural_body", scale=0.5, val_frame_step=1)
    assert [name[-1] for name in task.data.scoring_samples("val").names[:4]] == list("1357")
    assert blank_psnr(task, "val") == pytest.approx(7.9, abs=0.15)
    view = task.data.records("val")[9]
    columns, rows = view.camera.project(view.pose.vertices.numpy()).round().astype(int).T
    assert read_silhouette(view)[rows, columns].mean() > 0.88


def test_half_of_a_persons_rays_hit_the_silhouette_and_none_its_edge(tiny_data):
    task = resolved(tiny_data("body"), "neural_body", boundary_band=3)
    view = task.data.records("train")[0]
    rays, silhouette = task.data.training_samples().load(0), torch.from_numpy(read_silhouette(view)).float()
    columns, rows = view.camera.project((rays["origins"] + rays["directions"]).numpy()).round().astype(int).T
    around = torch.nn.functional.avg_pool2d(silhouette[None], 3, 1, 1, count_include_pad=False)[0][rows, columns]
    assert (around[:512] == 1).all()
    assert set(around[512:].tolist()) == {0, 1}
    assert (rays["colours"][around == 0] == 0).all()  # the backdrop is grey in the files


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "annots.npy", {"cams": Payload()})
    with pytest.raises(InputError, match=r"annots\.npy.*only NumPy arrays are loaded"):
        resolved(tmp_path, "neural_body")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_from_numpy_1(tmp_path):
    np.save(tmp_path / "a.npy", {"Rh": np.ones(3), "n": np.float32(2)})
    content = (tmp_path / "a.npy").read_bytes()
    old = pickle.dumps(np.load(tmp_path / "a.npy", allow_pickle=True), 3).replace(b"numpy._core", b"numpy.core")
    (tmp_path / "a.npy").write_bytes(content[:128] + old)
    assert load_pickled(tmp_path / "a.npy")["Rh"].tolist() == [1, 1, 1]


def write_capture(root, top=(), frame=(), encoding="utf-8"):
    for number in range(3):
        Image.new("RGBA", (16, 12), (255, 0, 0, 51)).save(root / f"{number}.png")
    frames = [{"file_path": f".\\{number}.png", "transform_matrix": POSE, **dict(frame)} for number in range(3)]
    content = {"fl_x": 20, "cx": 16, "cy": 12, "w": 32.0, "h": 24.0, **dict(top), "frames": frames}
    (root / "transforms.json").write_text(json.dumps(content), encoding)


def test_nerfstudio_features(tmp_path):
    write_capture(tmp_path, {"val_filenames": ["2.png"]}, {"fl_x": 40, "mask_path": "mask.png"}, "utf-8-sig")
    Image.fromarray(np.arange(192).reshape(12, 16) >= 96).save(tmp_path / "mask.png")
    task = resolved(tmp_path, background="white")
    (view,) = task.data.records("val")
    assert (view.name, view.camera.lens.fx, view.camera.lens.cx, view.camera.lens.width) == ("2", 20, 7.5, 16)
    picture = load_picture(view, task.job.data)
    assert (picture.colours[0].tolist(), picture.pools[0].tolist()) == ([255, 204, 204], list(range(96, 192)))


@pytest.mark.parametrize(
    ("top", "frame", "data", "sentence"),
    [
        ({}, {"transform_matrix": [[1, 0], [0, 1]]}, {}, "frame 0, cannot be used .*not a 4 x 4 pose"),
        ({}, {"transform_matrix": None}, {}, "frame 0, has no 'transform_matrix'"),
        ({"w": 24, "h": 32}, {}, {}, r"0\.png is 16 x 12, but its camera is 24 x 32"),
        ({"camera_model": "VR180_L"}, {}, {}, "camera_model 'VR180_L', which is none of COLMAP's"),
        ({}, {"file_path": "lost.png"}, {}, "has no train views with images"),
        ({}, {}, {"scale": 0.1}, "data.scale is 0.1, which leaves 2 x 1 pixels"),
        ({}, {}, {"train_cameras": [0]}, "data.train_cameras is .* no effect on transforms data"),
    ],
)
def test_faults_in_a_capture_are_named(tmp_path, top, frame, data, sentence):
    write_capture(tmp_path, top, frame)
    with pytest.raises(InputError, match=sentence):
        resolved(tmp_path, **data)


def test_fields_and_data_that_do_not_fit(tiny_data):
    with pytest.raises(InputError, match=r"has a moving person; set model\.name=neural_body"):
        resolved(tiny_data("body"))
    with pytest.raises(InputError, match="needs the same number of posed vertices"):
        resolved(tiny_data("rendering"), "neural_body")
    one_frame = resolved(tiny_data("body"), "nerf", frames=[1, 1], train_cameras=[0, 1])
    assert one_frame.data.training_samples().names == ["frame0001_view0000", "frame0001_view0001"]


def test_vertices_in_millimetres_are_named(tiny_data, tmp_path):
    data = shutil.copytree(tiny_data("body"), tmp_path / "data")
    for path in (data / "vertices").iterdir():
        np.save(path, 1000 * np.load(path))
    with pytest.raises(InputError, match=r"of the body's vertices fall inside .*000000.png; check the units"):
        resolved(data, "neural_body")
