"""`init` on videos and photographs of a generated room, with the real COLMAP."""

import os

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.spatial import procrustes

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.tasks.rendering.capture import frames, scene_folder
from raytrain_jobs.tasks.rendering.capture.pairs import loop_pairs
from raytrain_jobs.tasks.rendering.demo import looking_at_origin
from tests.support import save_image, write
from tests.tasks.rendering import captures

WIDTH, HEIGHT, FOCAL = 240, 180, 230
POSES = [looking_at_origin(0.3 + 0.12 * number, 0.4 + 0.08 * (number % 3)) for number in range(8)]


def noise(seed, side=100):
    return np.random.RandomState(seed).randint(0, 256, (side, side, 3), np.uint8)


def photograph(pose):
    """A floor and two walls that meet at (-1, -1, -1)."""
    x, y = np.meshgrid(np.arange(WIDTH) - WIDTH / 2 + 0.5, np.arange(HEIGHT) - HEIGHT / 2 + 0.5)
    rays = np.stack([x / FOCAL, -y / FOCAL, -np.ones_like(x)], axis=2) @ pose[:3, :3].T
    depths = np.where(rays < 0, (-1 - pose[:3, 3]) / rays, np.inf)
    points, wall = pose[:3, 3] + depths.min(axis=2, keepdims=True) * rays, depths.argmin(axis=2)
    places = [(12 * np.delete(points, axis, axis=2) + 15).astype(np.float32) for axis in range(3)]
    return np.choose(wall[..., None], [cv2.remap(noise(n), places[n], None, cv2.INTER_CUBIC) for n in range(3)])


def write_video(path, pictures, turn=0):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 30, options={"crf": "12"})
        stream.height, stream.width = pictures[0].shape[:2]
        if turn:
            stream.set_display_rotation(turn)
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        file.mux(stream.encode())
    return path


def assert_posed(scene, count):
    views = sorted(captures.read(scene)[0].data.records("all"), key=lambda view: view.name)
    assert len(views) == count
    assert procrustes([pose[:3, 3] for pose in POSES], [view.camera.origin for view in views])[2] < 0.01
    assert (views[0].camera.lens.width, views[0].camera.lens.fx) == (WIDTH, pytest.approx(FOCAL, rel=0.1))
    return views


def test_a_video_gives_its_sharp_frames_upright_with_their_poses_and_a_job_that_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_LEAST_FRAMES", 8)
    pictures = [
        np.rot90(picture if take == number % 3 else cv2.GaussianBlur(picture, (0, 0), 2))
        for number, picture in enumerate(map(photograph, POSES))
        for take in range(3)
    ]
    video, out = write_video(tmp_path / "my room.MOV", pictures, turn=-90), tmp_path / "jobs/room.yaml"
    result = raytrain_jobs.init("rendering", video, "run.cpus=1", f"run.storage={tmp_path}", out=out)
    assert (result.format, result.faults) == ("colmap", 0)
    assert "COLMAP placed 8 of 8 images" in result.assumptions[1]
    views = assert_posed(tmp_path / "jobs/room-scene", 8)
    assert [view.name for view in views] == [f"frame_{3 * number + number % 3:06d}" for number in range(8)]
    assert abs(np.array(Image.open(views[0].image), float) - photograph(POSES[0])).mean() < 15
    trained = raytrain_jobs.train(out, "run.workers=0", "train.steps=12", "model.budget=1500", "data.scale=0.2")
    assert trained.metrics["psnr"] > trained.metrics["blank_psnr"] + 5

    out.unlink()
    monkeypatch.setattr(scene_folder, "find_spec", lambda name: None)
    assert "were solved before" in " ".join(raytrain_jobs.init("rendering", video, out=out).assumptions)
    out.unlink()
    with pytest.raises(InputError, match="room-scene exists, and is not made from"):
        raytrain_jobs.init("rendering", write_video(tmp_path / "other.mp4", pictures[:4]), out=out)
    with pytest.raises(InputError, match=r"install this package's \[poses\] extra"):
        raytrain_jobs.init("rendering", video, out=tmp_path / "jobs/other.yaml")
    assert [path.name for path in out.parent.iterdir()] == ["room-scene"]


@pytest.mark.slow
def test_photographs_are_turned_and_posed_and_left_as_they_are(tmp_path):
    for number, pose in enumerate(POSES):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation], exif[ExifTags.IFD.GPSInfo] = 6 if number % 2 else 1, {1: "N"}
        pixels = np.rot90(photograph(pose), number % 2)
        save_image(tmp_path / f"photos/Bild ä {number}.JPG", pixels, exif=exif, quality=95)
    for number in range(3):
        save_image(tmp_path / f"photos/stray{number}.png", cv2.resize(noise(10 + number, 40), (WIDTH, HEIGHT)))
    save_image(tmp_path / "photos/masks/stray0.png", noise(0))
    write(tmp_path / "photos/cut.jpg", (tmp_path / "photos/Bild ä 0.JPG").read_bytes()[:2000])
    before = {path: path.read_bytes() for path in write(tmp_path / "photos/a.heic", "").parent.rglob("*.*")}
    with pytest.raises(InputError, match=r"cut\.jpg.*data\.skip_faulty=true"):
        raytrain_jobs.init("rendering", tmp_path / "photos", out=tmp_path / "job.yaml")
    with pytest.raises(InputError, match="give an --out outside that"):
        raytrain_jobs.init("rendering", tmp_path / "photos", out=tmp_path / "photos/job.yaml")
    said = " ".join(
        raytrain_jobs.init(
            "rendering", tmp_path / "photos", "run.cpus=1", "data.skip_faulty=true", out=tmp_path / "job.yaml"
        ).assumptions
    )
    assert all(text in said for text in ("placed 8 of 11", "That is few", "Walk slowly", "a.heic, cut.jpg, masks/"))
    assert ExifTags.IFD.GPSInfo not in Image.open(assert_posed(tmp_path / "job-scene", 8)[0].image).getexif()
    assert {path: path.read_bytes() for path in (tmp_path / "photos").rglob("*.*")} == before


def test_what_cannot_be_posed_is_refused_and_leaves_nothing(tmp_path):
    (data := tmp_path / "data").mkdir()
    blank = write_video(data / "blank.mp4", [np.zeros((32, 32, 3), np.uint8)] * 4)
    for source, sentence in [
        (blank, "placed 0 of the 4 images.*Walk slowly"),
        (write(data / "film/blank.mp4", "").parent, r"give one video, such as .*blank\.mp4"),
        (write(data / "phone/a.HEIC", "").parent, "export them as JPEG"),
        (write(data / "notes.txt", "text"), "notes.txt"),
        (write(data / "cut.mov", blank.read_bytes()[:200]), "Cannot read .*cut.mov as a video"),
        (write(data / "list.ffconcat", "ffconcat version 1.0\nfile blank.mp4\n"), "Cannot read .* as a video"),
        (write_video(data / "still.mkv", [noise(0)]), "has only 1 frames"),
    ]:
        with pytest.raises(InputError, match=sentence):
            raytrain_jobs.init("rendering", source, out=tmp_path / "job.yaml")
    assert [*tmp_path.iterdir()] == [data]


def test_loops_are_closed_between_frames_that_look_the_same_way_and_never_across():
    poses = np.array([looking_at_origin(2 * np.pi * number / 20, 0.3) for number in range(40)])  # twice round
    pairs = loop_pairs([*range(40)], poses[:, :3, 3], -poses[:, :3, 2])
    assert {(number, number + 20) for number in range(20)} <= set(pairs)
    assert {second - first for first, second in pairs} <= {18, 19, 20, 21, 22, 38, 39}


def test_a_damaged_frame_costs_only_itself(tmp_path, caplog):
    video = write_video(tmp_path / "a.mp4", [noise(number, 32) for number in range(12)])
    with av.open(str(video)) as file:
        *_, start = (packet.pos for packet in file.demux(video=0) if packet.size)
    write(video, video.read_bytes()[:start] + b"\xff" * 8 + video.read_bytes()[start + 8 :])
    frames.write_frames(video, tmp_path)
    assert 8 <= len([*tmp_path.glob("*.jpg")]) < 12
    assert "are damaged" in caplog.text


def test_the_log_of_a_crashed_colmap_is_kept(tmp_path, monkeypatch):
    write(tmp_path / "broken/pycolmap.py", "raise SystemExit('no such instruction')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"), prepend=os.pathsep)
    video = write_video(tmp_path / "a.mp4", [noise(number, 32) for number in range(4)])
    with pytest.raises(raytrain_jobs.RunError, match=r"Its log is .*job-scene-colmap\.log"):
        raytrain_jobs.init("rendering", video, out=tmp_path / "job.yaml")
    assert "no such instruction" in (tmp_path / "job-scene-colmap.log").read_text()
