"""Each limit of docs/data.md holds in every format, and its refusal names the file without reading it all."""

import os
import struct
import time
import zlib

import numpy as np
import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.data.video import upright_frames
from tests.data.test_every_format import MASKS, POINTS, random_set
from tests.shards import encoded, write_shard
from tests.support import write

SIDE = 12_500
UNUSED = ("README.roboflow.txt", "5000.jpg")
IMAGES, SHARDS = (".png", ".jpg"), (".tar", ".parquet")
# The last case of each format, and every kind of point file.
CASES = {("segmentation", name.split()[0]): writer for name, writer in MASKS.items()}
CASES |= {("counting", name if "point_files" in name else name.split()[0]): writer for name, writer in POINTS.items()}


def huge_png():
    content = bytearray(encoded(np.zeros((1, 1))))
    content[16:24] = struct.pack(">II", SIDE, SIDE)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def faults(task, root, format):
    job, started = {"task": task, "data": {"root": str(root), "format": format}}, time.process_time()
    job["model"] = {"backbone": "test_resnet", "pretrained": False}
    try:
        found = [one.message for one in raytrain_jobs.check(job, out=root.parent / "sheet.png").faults]
    except InputError as error:
        found = [str(error)]
    assert time.process_time() - started < 10
    return found


def struck(root, suffixes, strike):
    """One file of each folder and extension in turn, each mended afterwards."""
    kinds = {(path.parent, path.suffix): path for path in sorted(root.rglob("*.*")) if path.suffix in suffixes}
    for path in kinds.values():
        counts = path.name not in UNUSED and (path.parent.name, path.suffix) != ("images", ".npy")
        if counts and not {"val", "valid", "val_data"} & set(path.relative_to(root).parts):
            content = path.read_bytes()
            strike(path)
            yield path
            path.write_bytes(content)


LIMITS = {
    "pixels": (IMAGES, lambda path: path.write_bytes(huge_png()), "more than 150,000,000 pixels"),
    "bytes": (
        (".json", ".xml", ".txt", ".csv", ".mat", ".npy", ".yaml", ".names"),
        lambda path: os.truncate(path, 2**31 + 1),
        "such a file may have",
    ),
    "depth": ((".json",), lambda path: path.write_text("[" * 5000 + path.read_text()), "levels deep"),
    "entities": (
        (".xml",),
        lambda path: path.write_text('<!DOCTYPE a [<!ENTITY x "y">]>' + path.read_text()),
        "XML entities",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "case"), [one for one in CASES if one[1] not in ("parquet", "webdataset")])
def test_a_file_beyond_a_limit(tmp_path, task, case):
    CASES[task, case](root := tmp_path / "set", random_set(0))
    tried, missed = 0, []
    for limit, (suffixes, strike, sentence) in LIMITS.items():
        for path in struck(root, suffixes, strike):
            found, tried = faults(task, root, case.split()[0]), tried + 1
            if not any(path.name in one and sentence in one for one in found):
                missed.append((limit, str(path.relative_to(root)), found))
    assert tried
    assert missed == []


@pytest.mark.parametrize("suffix", SHARDS)
@pytest.mark.parametrize("task", ["segmentation", "counting"])
def test_an_image_in_a_shard(tmp_path, task, suffix):
    label = encoded(np.eye(8)) if task == "segmentation" else [[3, 4]]
    samples = [(encoded(np.full((8, 8, 3), number)), label) for number in range(5)]
    write_shard(tmp_path / f"set/train-0{suffix}", [*samples, (huge_png(), label)])
    found = faults(task, tmp_path / "set", "auto")
    assert [one for one in found if f"train-0{suffix}" in one and "more than 150,000,000 pixels" in one]


def test_a_huge_table_of_something_else_is_passed_over(tmp_path):
    POINTS["table"](root := tmp_path / "set", random_set(0))
    os.truncate(write(root / "weather.csv", "day,rain\n"), 2**31 + 1)
    assert faults("counting", root, "auto") == []


def test_the_frames_of_a_video(tmp_path):
    video = write(tmp_path / "wide.mp4", f"YUV4MPEG2 W{SIDE} H{SIDE} F25:1 Cmono\nFRAME\n")
    os.truncate(video, video.stat().st_size + SIDE**2)
    for read in (
        lambda: next(upright_frames(video)),
        lambda: raytrain_jobs.init("rendering", video, out=tmp_path / "a.yaml"),
    ):
        with pytest.raises(InputError, match=r"frames of .*wide\.mp4 have more than 150,000,000 pixels"):
            read()
