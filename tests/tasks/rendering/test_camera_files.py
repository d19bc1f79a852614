"""What the fields of camera files mean, what is said about them, and what `data.reading: 1` keeps."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
import trimesh
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.data.validation import collecting
from raytrain_jobs.tasks import build_task
from tests.support import write
from tests.tasks.rendering.captures import (
    HEIGHT,
    PIXELS,
    TO_OPENCV,
    WIDTH,
    first_picture,
    init,
    read,
    ring,
    write_colmap,
    write_images,
    write_transforms,
)

KEPT = np.ones((HEIGHT, WIDTH), bool)
KEPT[3:8, 5:11] = False
ON_EARTH = np.array([4.1e6, 6e5, 4.83e6])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def names(task):
    return sorted(view.name[-2:] for view in task.data.records("all"))


@pytest.mark.parametrize(
    ("fields", "lower", "side"),
    [
        ({"aabb_scale": 1, "scale": 0.11, "offset": [0.5] * 3}, [-4.5455] * 3, 9.0909),
        ({"aabb_scale": 2, "scale": 0.5, "offset": [0.5, 0, 1]}, [-2, -1, -3], 4),
        ({"scale": 0.25, "offset": 0.25}, [-1] * 3, 4),
        ({"aabb": [[-1, 0, 0], [3, 2, 1]], "scale": 9}, [-1, -1, -1.5], 4),
    ],
)
def test_instant_ngps_cube_is_the_box(root, fields, lower, side):
    task, said = read(write_transforms(root, **fields))
    np.testing.assert_allclose(task.job.data.box, [lower, np.add(lower, side)], atol=2e-4)
    assert "data.box overrules" in said
    before = read(root, reading=1)[0].job.data.box
    assert before[1][0] == pytest.approx(fields["aabb_scale"] / 0.66 if "aabb_scale" in fields else 4, abs=1e-3)


@pytest.mark.parametrize(
    ("top", "frame", "sentence"),
    [
        ({"ftheta_p0": 0}, {}, "has ftheta_p0, for an f-theta lens"),
        ({"envmap": "sky.exr"}, {}, "has envmap"),
        ({"rolling_shutter": [0, 0, 1]}, {"transform_matrix_end": np.eye(4).tolist()}, "has a transform_matrix_end"),
        ({"is_fisheye": True, "k5": 0.1}, {}, "has k5, which its OPENCV lens lacks"),
        ({"scale": -1}, {}, "the scene's box from scale in"),
        ({}, {"transform_matrix": ring()[1].T.tolist()}, "is transposed"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(root, top, frame, sentence):
    with pytest.raises(InputError, match=sentence):
        read(write_transforms(root, frame=lambda number: frame, **top))
    assert len(names(read(root, reading=1)[0])) == 6


def test_rays_in_files_are_refused_with_a_fix_that_works(root):
    write(write_transforms(root) / "images/rays_v01.dat", b"")
    with pytest.raises(InputError, match=r'rays_v01\.dat .* add "enable_ray_loading": false'):
        read(root)
    assert read(write_transforms(root, enable_ray_loading=False))[1] == ""


def test_fields_and_files_that_are_not_used_are_said(root):
    listed = {"train_filenames": [f"./images/v0{n}.png" for n in (0, 1, 2, 3, 9)], "val_filenames": ["images/v04.png"]}
    write_images(root, 7)
    write_colmap(root / "colmap/sparse/0", ring())
    task, said = read(
        write_transforms(root, frame=lambda n: {"depth_file_path": "d.png", "scale": 2}, sk_x=1, **listed)
    )
    assert names(task) == ["00", "01", "02", "03", "04"]
    for words in ("no depths: depth_file_path", "unknown fields scale, sk_x", "data.format=colmap"):
        assert words in said
    for words, file in (("no pose", "v06.png"), ("in none of the lists", "v05.png"), ("not among its frames", "v09")):
        assert any(words in line and line.endswith(file) for line in said.splitlines())


def test_instant_ngp_picks_frames_and_a_frame_has_its_own_field_of_view(root):
    def frame(number):
        start = {"transform_matrix": None, "transform_matrix_start": ring()[number].tolist()}
        return {"sharpness": 10 if number == 2 else 100, "camera_angle_x": np.pi / 2} | start

    task, said = read(write_transforms(root, frame=frame, n_frames=5, sharpness_discard_threshold=0.5))
    assert names(task) == ["00", "01", "03", "04"]
    assert said.count("as n_frames or sharpness_discard_threshold") == 2
    assert task.data.records("val")[0].camera.lens.fx == pytest.approx(WIDTH / 2)


def palette(kept, colours):
    image = Image.fromarray(kept.astype(np.uint8), "P")
    image.putpalette(colours)
    return image


def layers(*parts):
    return Image.fromarray(np.dstack([np.broadcast_to(part, KEPT.shape) for part in parts]).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "mask", "was_right"),
    [
        ("m.jpg", Image.fromarray(KEPT).convert("L"), False),
        ("m.webp", Image.fromarray(KEPT).convert("RGB"), False),
        ("m.tif", Image.fromarray(KEPT).convert("RGB").convert("CMYK"), False),
        ("m.tif", Image.fromarray(KEPT * np.float32(0.5)), False),
        ("m.png", Image.fromarray(KEPT * np.uint16(1)), True),
        ("m.tif", KEPT.astype(np.int64), False),
        ("m.png", palette(~KEPT, [255, 255, 255, 0, 0, 0]), False),
        ("m.png", palette(KEPT, [68, 1, 84, 0, 0, 0]), True),
        ("m.gif", Image.fromarray(KEPT).convert("L"), True),
        ("m.png", layers(255, 255, 255, 255 * KEPT), False),
        ("m.png", layers(255, 255 * KEPT), False),
        ("m.png", layers(0, 0, 200 * KEPT, 255), True),
        ("m.png", layers(255 * KEPT, 255 * ~KEPT), True),
    ],
)
def test_masks_in_any_format(root, name, mask, was_right):
    path = write_transforms(root, ring(2), mask_path=name) / name
    tifffile.imwrite(path, mask) if isinstance(mask, np.ndarray) else mask.save(path)
    assert first_picture(root).scored.tolist() == KEPT.ravel().tolist()
    try:
        before = first_picture(root, reading=1).scored.tolist()
    except InputError:
        before = None
    assert (before == KEPT.ravel().tolist()) == was_right


def test_dynamic_masks_hide_what_is_white(root):
    write_transforms(root)
    for number in range(6):
        Image.fromarray(~KEPT).save(root / f"images/dynamic_mask_v{number:02d}.png")
    task, said = read(root)
    assert said.startswith("Masks leave 87.5% of a view's pixels")
    assert "no pose" not in said
    assert first_picture(root).pools[0].tolist() == np.flatnonzero(KEPT).tolist()
    assert first_picture(root, masks=None).scored.all()
    assert first_picture(root, reading=1).scored.all()
    used = {role: [path.name for path in paths] for role, paths in task.data.files_used().items()}
    assert (used["cameras and poses"], used["val masks"]) == (["transforms.json"], ["dynamic_mask_v00.png"])


def test_transparency_and_a_fisheyes_circle(root):
    write_transforms(root, is_fisheye=True, fisheye_crop_radius=8, black_transparent=True, w=40, h=24, fl_x=50)
    write_images(root, 1, PIXELS * KEPT[..., None])
    Image.fromarray(np.arange(WIDTH) + np.zeros((HEIGHT, 1)) > 1).save(root / "images/v00.png.alpha.png")
    picture = first_picture(root, background="white")
    expected = np.where(KEPT[..., None], PIXELS, 255)
    expected[:, :2] = 255
    assert picture.colours.tolist() == expected.reshape(-1, 3).tolist()
    assert picture.scored.sum() == 52  # pixel centres within 4 of a corner between pixels


def test_reduced_images_keep_their_full_size_masks(root):
    Image.fromarray(KEPT.repeat(2, 0).repeat(2, 1)).save(write_transforms(root, mask_path="m.png") / "m.png")
    (root / "images").rename(root / "images_2")
    assert first_picture(root).scored.tolist() == KEPT.ravel().tolist()


def test_colmaps_masks_are_offered(root):
    write_images(root, 6)
    write_colmap(root / "sparse/0", ring())
    (root / "masks").mkdir()
    Image.fromarray(KEPT).save(root / "masks/v00.png.png")
    assert "set data.masks=masks." in read(root)[1]
    assert first_picture(root).scored.all()
    assert first_picture(root, masks="masks").scored.tolist() == KEPT.ravel().tolist()
    with pytest.raises(InputError, match=r"data\.masks is 'sparse', but .* has no image"):
        read(root, masks="sparse")


@pytest.mark.parametrize("format", ["colmap", "transforms"])
def test_poses_are_of_the_stored_pixels_unless_the_cameras_size_is_upright(root, format):
    def capture(tag, width=WIDTH, height=HEIGHT):
        write_transforms(root, tag=tag, w=width, h=height)
        write_colmap(root / "sparse/0", ring(), f"SIMPLE_PINHOLE {width} {height} 25 {width / 2} {height / 2}")

    def shows(turns, **data):
        return (
            first_picture(root, format=format, **data).colours.tolist()
            == np.rot90(PIXELS, turns).reshape(-1, 3).tolist()
        )

    capture(3)
    assert (shows(0), shows(2, exif="apply"), shows(2, reading=1)) == (True, True, True)
    assert read(root, format=format, reading=1)[0].job.data.exif == "auto"
    made = init(root, f"data.format={format}")
    assert read_job(made.job)["data"]["exif"] == "ignore"
    assert any("6 photographs have an EXIF" in text and "data.exif=apply" in text for text in made.assumptions)
    capture(6)
    assert shows(0)
    with pytest.raises(InputError, match=r"is 12 x 20, but its camera is 20 x 12; set data\.exif=ignore"):
        read(root, format=format, exif="apply")
    capture(6, HEIGHT, WIDTH)
    assert (shows(-1), shows(-1, reading=1)) == (True, True)


def test_the_largest_colmap_model_is_read(root):
    write_images(root, 7)
    for name, count in (("0", 3), ("1", 6), ("2", 4)):
        write_colmap(root / "sparse" / name, ring(count))
    task, said = read(root)
    assert len(names(task)) == 6
    assert "sparse/0 poses 3 images, sparse/1 poses 6 images" in said
    assert f"1 images have no pose in sparse/1, and are left out. {root}/images/v06.png" in said
    assert read_job(init(root).job)["data"]["colmap_model"] == "sparse/1"
    assert len(names(read(root, colmap_model="sparse/2")[0])) == 4
    before = read(root, reading=1)[0]
    assert (len(names(before)), before.job.data.colmap_model) == (3, "auto")
    with pytest.raises(InputError, match="it has sparse/0, sparse/1, sparse/2"):
        read(root, colmap_model="1")
    shutil.rmtree(root / "sparse/0")
    assert len(names(read(root)[0])) == 6


@pytest.mark.parametrize(
    ("convention", "written", "is_fault"),
    [
        ("world_to_camera", np.linalg.inv, True),
        ("opencv_world_to_camera", lambda pose: np.linalg.inv(pose @ TO_OPENCV), True),
        ("opencv_camera_to_world", lambda pose: pose @ TO_OPENCV, False),
    ],
)
def test_check_names_poses_of_another_convention_and_the_key_mends_them(root, convention, written, is_fault):
    job = init(write_transforms(root, [written(pose) for pose in ring(8)])).job
    found = raytrain_jobs.check(job)
    (message,) = [one.message for one in (found.faults if is_fault else found.warnings) if "data.poses" in one.message]
    assert f"set data.poses={convention}," in message
    assert ("inverted poses" in message) == is_fault
    task, said = read(root, poses=convention)
    assert said == ""
    np.testing.assert_allclose(task.data.records("train")[0].camera.to_opengl(), ring(8)[1][:3], atol=1e-12)
    assert "data.poses" not in read(root, poses="camera_to_world")[1]


def test_inverted_poses_are_named_where_the_scene_is_off_centre_and_in_a_colmap_model(root):
    poses = [np.linalg.inv(pose + np.outer([0.5, 0.3, 0.2, 0], [0, 0, 0, 1])) for pose in ring(12)]
    assert "set data.poses=world_to_camera" in read(write_transforms(root, poses))[1]
    write_colmap(root / "sparse/0", [TO_OPENCV @ pose for pose in poses])
    assert "as inverted poses they surround one point" in read(root, format="colmap")[1]


def test_a_box_that_no_camera_sees_is_said(root):
    assert "No camera sees the box" in read(write_transforms(root), box=[[0, 0, 50], [1, 1, 51]])[1]


def test_georeferenced_poses_train_as_at_zero_and_outputs_stay_where_they_are(tiny_job, tiny_data, tmp_path):
    results = {}
    for name, shift in (("near", np.zeros(3)), ("far", ON_EARTH)):
        data = shutil.copytree(tiny_data("rendering"), tmp_path / f"{name}-data")
        for path in data.glob("transforms_*.json"):
            content = json.loads(path.read_text())
            for frame in content["frames"]:
                pose = np.round(frame["transform_matrix"], 6)  # no longer quite a rotation
                frame["transform_matrix"] = (pose + np.outer([*shift, 0], [0, 0, 0, 1])).tolist()
            path.write_text(json.dumps(content))
        box = (shift + np.array([[-1.5], [1.5]])).tolist()
        settings = (f"name={name}", f"data.root={data}", f"data.box={box}", "data.near=2", "train.steps=20")
        run = raytrain_jobs.train(tiny_job("rendering"), *settings, "model.mesh_voxel=0.1", "model.mesh_density=1")
        image = raytrain_jobs.predict(run.run, data / "transforms_val.json", out=tmp_path / f"{name}-out").files[0]
        results[name] = run, np.array(Image.open(image), int)
    (near, near_image), (far, far_image) = results.values()
    assert far.metrics["psnr"] == pytest.approx(near.metrics["psnr"], abs=0.02)
    np.testing.assert_allclose(far_image, near_image, atol=2)

    def bounds(run, name):
        return trimesh.load(raytrain_jobs.export(run.run, format="mesh", out=tmp_path / name).files[0]).bounds

    expected = bounds(near, "near.ply")
    for name in ("a.ply", "a.obj", "a.glb"):
        np.testing.assert_allclose(bounds(far, name) - ON_EARTH, expected, atol=0.01)
    with pytest.raises(InputError, match="would round coordinates"):
        bounds(far, "a.stl")
    assert read(data, reading=1)[0].job.data.origin == "auto"


def test_a_georeferenced_colmap_model_gets_its_origin_written_down(root):
    write_images(root, 6)
    write_colmap(root / "sparse/0", [pose + np.outer([*ON_EARTH, 0], [0, 0, 0, 1]) for pose in ring()])
    assert read_job(init(root).job)["data"]["origin"] == ON_EARTH.tolist()
    np.testing.assert_allclose(np.mean(read(root)[0].job.data.box, axis=0), ON_EARTH, atol=0.3, rtol=0)
    torch.testing.assert_close(first_picture(root).camera.all_rays()[0][0], torch.tensor(ring()[0][:3, 3]).float())


def test_faulty_views_are_skipped_and_workers_get_their_names(root):
    def frame(number):
        return {7: {"transform_matrix": np.diag([1, 2, 3, 1]).tolist()}, 9: {"mask_path": "lost.png"}}.get(number, {})

    write_transforms(root, ring(40), frame)
    write(root / "images/v03.png", b"no image")
    write(root / "images/v05.png", (root / "images/v05.png").read_bytes()[:400])
    with pytest.raises(InputError, match=r"v03\.png"):
        read(root)
    with collecting() as found:
        task = build_task({"task": "rendering", "data": {"root": str(root), "skip_faulty": True}}).resolved()
    left_out = [f"images/v0{number}" for number in (3, 5, 7, 9)]
    assert (task.job.data.skip_faulty, found.faults) == (left_out, [])
    assert sorted({one.file for one in found.skipped}) == left_out
    write_images(root, 6)  # mended since, which must not move the split
    worker = build_task(task.job.model_dump()).data
    assert len(names(task)) == 36
    for split in ("train", "val"):
        assert worker.scoring_samples(split).names == task.data.scoring_samples(split).names
    for number in range(20, 23):
        write(root / f"images/v{number}.png", b"")
    with pytest.raises(InputError, match="5 of 40 samples are faulty"):
        read(root, skip_faulty=True)


def test_a_persons_faulty_view_is_skipped(tiny_data, root):
    write(shutil.copytree(tiny_data("body"), root) / "mask_cihp/camera2/000001.png", b"")
    Image.open(mask := root / "mask_cihp/camera4/000001.png").save(mask.with_suffix(".bmp"))
    mask.unlink()
    job = {"task": "rendering", "data": {"root": str(root), "skip_faulty": True}, "model": {"name": "neural_body"}}
    assert build_task(job).resolved().job.data.skip_faulty == ["frame0001_view0002"]
