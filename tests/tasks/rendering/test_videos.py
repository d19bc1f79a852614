import json
import math
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.inference.video import mp4_bytes
from raytrain_jobs.tasks.rendering.camera_paths import pinhole, through
from raytrain_jobs.tasks.rendering.cameras import Camera, level_up
from raytrain_jobs.tasks.rendering.demo import FIELD_OF_VIEW, looking_at_origin
from tests.support import REPOSITORY, mutations, write

ONE = "run.cpus=1"


def watched(path):
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt) == ("h264", "yuv420p")
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(stream)], float), stream.average_rate


def camera_path(poses, **more):
    entries = [{"camera_to_world": pose.ravel().tolist(), "fov": math.degrees(FIELD_OF_VIEW)} for pose in poses]
    return {"render_width": 32, "render_height": 32, "seconds": 0.5, "camera_path": entries} | more


def test_colours_and_odd_sizes_survive(tmp_path):
    colours = [(255, 0, 0), (20, 200, 90), (250, 250, 250)]
    frames, _ = watched(write(tmp_path / "a.mp4", mp4_bytes((np.full((17, 31, 3), c, np.uint8) for c in colours), 30)))
    assert frames.shape == (3, 18, 32, 3)
    np.testing.assert_allclose(frames.mean((1, 2)), colours, atol=4)


def test_an_orbit_and_a_fly_through(trained, tmp_path):
    run = str(trained("splats"))
    main(["predict", run, ONE, "--orbit", "--seconds", "1", "--width", "48", "--out", str(tmp_path / "a.mp4")])
    (orbit, rate), (gif,) = (
        watched(tmp_path / "a.mp4"),
        raytrain_jobs.predict(run, None, ONE, out=tmp_path, orbit=True).files,
    )
    assert (orbit.shape, rate) == ((30, 48, 48, 3), 30)
    assert (
        abs(orbit[0] - np.array(Image.open(gif).convert("RGB").resize((48, 48)))).mean()
        < 5
        < abs(orbit[0] - orbit[15]).mean()
    )
    for _ in range(2):  # it replaces its own
        main(["predict", run, ONE, "--fly-through", "--seconds", "0.5", "--out", str(tmp_path)])
    assert watched(tmp_path / "fly-through.mp4")[0].shape == (15, 32, 32, 3)
    write(tmp_path / "a.mp4", (tmp_path / "a.mp4").read_bytes().replace(b"raytrain-jobs", b"someone-else!"))
    with pytest.raises(InputError, match="is not an earlier prediction"):
        raytrain_jobs.predict(run, out=tmp_path / "a.mp4", orbit=True)


def test_a_person_and_a_run_of_format_1_fly_too(trained, tmp_path):
    kept = shutil.copytree(REPOSITORY / "tests/fixtures/format-1/rendering", tmp_path / "kept")
    for run, overrides in ((trained("body"), []), (kept / "run", [f"data.root={kept / 'data'}"])):
        raytrain_jobs.predict(run, None, ONE, *overrides, out=tmp_path / "a.mp4", fly_through=True, seconds=0.1)
        assert len(watched(tmp_path / "a.mp4")[0]) == 3


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_the_path_passes_the_cameras_in_turn_at_an_even_pace(is_shuffled):
    angles = np.linspace(0, 2, 20) ** 2
    order = np.random.RandomState(0).permutation(20) if is_shuffled else np.arange(20)
    cameras = [Camera.from_opengl(None, looking_at_origin(angle, 0.3)) for angle in angles[order]]
    path = through(cameras, np.zeros(3), pinhole(8, 8, 8), 200)
    places = np.array([camera.origin for camera in path])
    steps = np.linalg.norm(np.diff(places, axis=0), axis=1)
    assert steps.sum() == pytest.approx(4 * 4 * math.cos(0.3), rel=0.1)
    assert steps[30:-30].max() < 1.1 * steps[30:-30].min()
    assert min(-camera.rotation[2] @ camera.origin / np.linalg.norm(camera.origin) for camera in path) > 0.999
    assert len(through(cameras[:1], np.zeros(3), pinhole(8, 8, 8), 5)) == 5
    across_a_cut = through([cameras[order.argmin()], cameras[abs(angles[order] - 2.8).argmin()]], np.zeros(3), None, 9)
    assert [np.linalg.norm(camera.origin) for camera in across_a_cut] == pytest.approx([4] * 9)


@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_nerfstudio_path_shows_what_its_cameras_do(trained, tiny_job, tiny_data, tmp_path, capsys, is_normalised):
    run, poses = trained("splats"), [looking_at_origin(angle, 0.4) for angle in (0, 2, 4)]
    drawn_at = [pose.copy() for pose in poses]
    if is_normalised:
        data, applied = (
            shutil.copytree(tiny_data("rendering"), tmp_path / "data"),
            np.eye(4)[[0, 2, 1, 3]] * [1, -1, 1, 1],
        )
        listed = json.loads((data / "transforms_train.json").read_text())
        (data / "transforms_train.json").unlink()
        write(data / "transforms.json", listed | {"applied_transform": applied[:3].tolist()})
        run = raytrain_jobs.train(tiny_job("splats"), f"data.root={data}").run
        turn = np.vstack([np.column_stack([Rotation.from_rotvec([1, 0.2, 0]).as_matrix(), [1, 2, 3]]), [0, 0, 0, 1]])
        write(tmp_path / "dataparser_transforms.json", {"transform": (turn @ applied)[:3].tolist(), "scale": 0.25})
        drawn_at = [turn @ pose * [[1, 1, 1, 0.25]] for pose in poses]
    (file,) = raytrain_jobs.predict(run, write(tmp_path / "tour.json", camera_path(drawn_at)), ONE, out=tmp_path).files
    (frames, rate), model = watched(file), raytrain_jobs.load(run, ONE)
    expected = np.array(
        [model({"camera_angle_x": FIELD_OF_VIEW, "transform_matrix": p.tolist()})["image"] for p in poses]
    )
    assert (file.name, rate) == ("tour.mp4", 6)
    assert abs(frames - expected).mean() < abs(frames - expected[[1, 2, 0]]).mean() / 2.5
    assert ("taken to be in the coordinates of the data" in capsys.readouterr().err) != is_normalised


def test_bad_paths_and_options_are_refused(trained, tiny_data, tmp_path):
    run, good = trained("splats"), camera_path([looking_at_origin(0, 0)])
    for change in ({"camera_type": "fisheye"}, {"camera_path": []}, {"render_width": 10**6}, {"seconds": 0}):
        with pytest.raises(InputError, match=r"a\.json"):
            raytrain_jobs.predict(run, write(tmp_path / "a.json", good | change), ONE, out=tmp_path)
    for content in mutations(json.dumps(good).encode(), 20):
        try:
            assert raytrain_jobs.predict(run, write(tmp_path / "a.json", content), ONE, out=tmp_path).files
        except InputError as error:
            assert "a.json" in str(error)
    for name, options, sentence in [
        ("a.mp4", {"orbit": True, "fly_through": True}, "give only one"),
        ("out", {"orbit": True, "seconds": 2}, "--seconds is for"),
        ("out", {"orbit": True, "width": 20}, "--width is for videos"),
        ("out", {"fly_through": True, "seconds": -1}, "give more than 0"),
    ]:
        with pytest.raises(InputError, match=sentence):
            raytrain_jobs.predict(run, out=tmp_path / name, **options)
    with pytest.raises(InputError, match="--fly-through is for rendering runs"):
        raytrain_jobs.predict(trained("custom"), out=tmp_path, fly_through=True)
    raytrain_jobs.predict(run, tiny_data("rendering") / "transforms_val.json", ONE, out=tmp_path / "val.mp4")
    assert len(watched(tmp_path / "val.mp4")[0]) == 2


def test_up_is_level_for_cameras_that_look_down_from_one_side():
    cameras = [Camera.from_opengl(None, looking_at_origin(angle, 0.8)) for angle in np.linspace(0, 2, 9)]
    assert level_up(cameras) == pytest.approx([0, 0, 1], abs=0.03)
    assert level_up(cameras[:1]) == pytest.approx(-cameras[0].rotation[1])
