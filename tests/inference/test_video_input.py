"""`predict` on a video."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.inference.video import Mp4Writer
from tests.support import write
from tests.tasks.counting.test_points import read_rows

MILLISECONDS = [0, 40, 80, 500, 540]


def film(path, image):
    """Lossless, with uneven gaps, as a phone leaves them."""
    frames = [np.array(Image.open(image))[:64, :80] for _ in MILLISECONDS]
    with av.open(path, "w") as file:
        stream = file.add_stream("ffv1", 25)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "bgr0"
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, (pixels, time) in enumerate(zip(frames, MILLISECONDS, strict=True)):
            pixels[:, : 12 * number] = pixels[0, 0]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return frames


def test_each_frame_gets_a_row_beside_those_of_photographs(trained, tiny_data, tmp_path):
    run, image, out = trained("counting"), tiny_data("counting") / "images/val-000.png", tmp_path / "out"
    frames, predictor = film(tmp_path / "gate.mkv", image), raytrain_jobs.load(run)
    (photograph,) = read_rows(*raytrain_jobs.predict(run, image, out=out).files)
    for _ in range(2):
        counts, video, points = raytrain_jobs.predict(
            run, tmp_path / "gate.mkv", out=out, points=True, fresh=True
        ).files
    *rows, kept = read_rows(counts)
    assert kept == photograph | {"frame": "", "seconds": ""}
    assert [(int(row["frame"]), 1000 * float(row["seconds"])) for row in rows] == list(enumerate(MILLISECONDS))
    expected = [predictor(frame) for frame in frames]
    assert [float(row["count"]) for row in rows] == pytest.approx([one["count"] for one in expected], abs=2e-3)
    assert [int(row["frame"]) for row in read_rows(points)] == [n for n in range(5) for _ in expected[n]["points"]]
    with av.open(video) as file:
        assert [round(1000 * frame.time) for frame in file.decode()] == MILLISECONDS


def test_segmentation_gives_areas_and_the_overlays_of_its_frames(trained, tiny_data, tmp_path):
    run = trained("segmentation")
    frames = film(tmp_path / "road.mkv", tiny_data("segmentation") / "images/val/val-000.png")
    areas, video = raytrain_jobs.predict(run, tmp_path / "road.mkv", out=tmp_path / "out").files
    Image.fromarray(frames[3]).save(tmp_path / "frame.png")
    (mask,) = raytrain_jobs.predict(run, tmp_path / "frame.png", out=tmp_path / "frame").files
    pixels = [int(row["pixels"]) for row in read_rows(areas) if row["frame"] == "3"]
    assert pixels == np.bincount(np.ravel(Image.open(mask)), minlength=4).tolist()
    with av.open(video) as file:
        shown = [frame.to_ndarray(format="rgb24").astype(int) for frame in file.decode()]
    errors = [abs(one - Image.open(tmp_path / "frame/overlays/frame.png")).mean() for one in shown]
    assert (np.argmin(errors), min(errors) < 6) == (3, True)
    assert raytrain_jobs.predict(run, tmp_path / "road.mkv", out=tmp_path / "bare", no_overlays=True).files == [
        tmp_path / "bare/areas.csv"
    ]


def test_an_interrupted_video_keeps_its_earlier_rows_and_another_of_its_stem_stays_apart(
    trained, tiny_data, tmp_path, monkeypatch
):
    run, image, out = trained("counting"), tiny_data("counting") / "images/val-000.png", tmp_path / "out"
    film(tmp_path / "gate.mkv", image)
    table, video = raytrain_jobs.predict(run, tmp_path / "gate.mkv", out=out).files
    real = Mp4Writer.add

    def until_full(self, pixels, seconds):
        if seconds > 0.1:
            raise OSError("No space left on device")
        real(self, pixels, seconds)

    other = shutil.copy(tmp_path / "gate.mkv", tmp_path / "gate.webm")
    assert raytrain_jobs.predict(run, other, out=out).files[1] == video.with_name("gate.webm.mp4")
    before = table.read_bytes()
    monkeypatch.setattr(Mp4Writer, "add", until_full)
    with pytest.raises(InputError, match="No space left"):
        raytrain_jobs.predict(run, tmp_path / "gate.mkv", out=out, points=True)
    assert (table.read_bytes(), len(read_rows(table))) == (before, 10)


def test_a_video_inside_a_folder_is_named_and_left_out(trained, tiny_data, tmp_path, capsys):
    write(tmp_path / "in/day/gate.MOV", "")
    shutil.copy(tiny_data("counting") / "images/val-000.png", tmp_path / "in")
    (table,) = raytrain_jobs.predict(trained("counting"), tmp_path / "in", out=tmp_path / "out").files
    assert [row["image"] for row in read_rows(table)] == ["val-000.png"]
    assert "left out: day/gate.MOV" in capsys.readouterr().err


def test_what_a_video_cannot_have_is_refused(trained, tmp_path):
    video = write(tmp_path / "notes.mp4", "no video")
    with pytest.raises(InputError, match=r"Cannot read .*notes\.mp4 as a video"):
        raytrain_jobs.predict(trained("counting"), video, out=tmp_path / "out")
    with pytest.raises(InputError, match="--workers is for images"):
        raytrain_jobs.predict(trained("counting"), video, out=tmp_path / "out", workers=2)
