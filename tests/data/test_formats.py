"""Formats from other packages, and text as people save it."""

import subprocess
import sys

import numpy as np
import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data import registry
from tests.support import REPOSITORY, resolved, save_image, write


def example(page, first_line):
    text = (REPOSITORY / "docs" / page).read_text()
    return text[text.index(first_line) :].partition("```")[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that installs a module as a package's entry point, for this test."""
    for task in ("counting", "rendering", "segmentation"):
        registry.formats_of(task)
    monkeypatch.setattr(registry, "_formats", dict(registry._formats))

    def install(source):
        write(tmp_path / "site/my_formats.py", source)
        write(tmp_path / "site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
        write(tmp_path / "site/mine-1.dist-info/entry_points.txt", "[raytrain_jobs.formats]\nmine = my_formats\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        registry._import_readers.cache_clear()

    yield install
    sys.modules.pop("my_formats", None)


def test_the_manuals_format_is_found_by_its_entry_point_and_trains(install, tiny_job, tmp_path):
    for number in range(6):
        save_image(tmp_path / f"data/{number}.jpg", np.full((48, 48, 3), 40 * number, np.uint8))
        save_image(tmp_path / f"data/{number}.gt.png", np.tri(48, dtype=np.uint8))
    assert "pairs" not in registry.formats_of("segmentation")
    install(example("extending.md", "# my_formats.py"))
    assert raytrain_jobs.init("segmentation", tmp_path / "data", out=tmp_path / "job.yaml").format == "pairs"
    overrides = (f"data.root={tmp_path / 'data'}", "data.format=pairs", "train.steps=2")
    run = raytrain_jobs.train(tiny_job("segmentation"), *overrides).run
    assert [row["pixels"] for row in raytrain_jobs.eval(run, split="all").table] == [6 * 1128, 6 * 1176]
    # Another process has not installed the format, and needs it only to read the data.
    command = [
        sys.executable,
        "-m",
        "raytrain_jobs",
        "predict",
        run,
        tmp_path / "data/0.jpg",
        "--out",
        tmp_path / "out",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert (tmp_path / "out/0.png").is_file()


def test_the_architecture_pages_format_reads_its_points(install, tmp_path):
    for name in ("a", "b"):
        save_image(tmp_path / f"data/{name}.png", np.zeros((32, 32, 3), np.uint8))
        write(tmp_path / f"data/{name}.xy", "3 4\n10.5 20\n" if name == "a" else "7 8\n")
    install(example("architecture.md", '"""A text file of'))
    records = resolved("counting", tmp_path / "data").data.records("all")
    assert {one.name: one.points.tolist() for one in records} == {"a.png": [[3, 4], [10.5, 20]], "b.png": [[7, 8]]}


_BOXES = """
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.shapes import LabelledImage, Shape, ShapeLabels

@data_format("boxes", tasks=["counting"], looks_like="a .box file beside each image")
def read(root, config):
    boxes = {file: Shape("car", box=tuple(map(float, file.read_text().split()))) for file in root.glob("*.box")}
    images = [LabelledImage(f.stem, "train", f.with_suffix(".png"), f, None, [box]) for f, box in boxes.items()]
    return ShapeLabels(images, counts_boxes=True)
"""


def test_a_formats_boxes_count_at_their_centres_and_a_broken_one_is_named(install, tmp_path):
    install(_BOXES)
    for name in "ab":
        save_image(tmp_path / f"data/{name}.png", np.zeros((32, 32, 3), np.uint8))
        write(tmp_path / f"data/{name}.box", "2 4 10 6")
    records = resolved("counting", tmp_path / "data").data.records("all")
    assert [one.points.tolist() for one in records] == [[[7, 7]]] * 2
    write(tmp_path / "data/b.box", "2 nan 10 6")
    with pytest.raises(InputError, match=r"b\.box has a box for b that is not four numbers"):
        resolved("counting", tmp_path / "data")


def test_a_broken_entry_point_is_named_and_costs_only_its_own_formats(install, tiny_job, capsys):
    install("import no_such_library")
    assert raytrain_jobs.check(tiny_job("counting")).faults == []
    assert "my_formats" in capsys.readouterr().err


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"data.format is 'kitti', but must be auto or one of camvid, .*coco"):
        resolved("segmentation", tmp_path, format="kitti")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize("text", ["", "a", "é", "Straße", "name: café\n", "€5;“a”\n", "<meta charset=koi8-r>é"])
def test_short_text_reads_the_same_in_each_encoding(tmp_path, caplog, encoding, text):
    assert read_text(write(tmp_path / "file", text.encode(encoding))) == text
    assert not caplog.records


def test_a_byte_that_windows_1252_lacks_changes_no_other_letter(tmp_path):
    assert read_text(write(tmp_path / "file", b"Stra\xdfe caf\xe9.jpg\n\x81")).startswith("Straße café.jpg\n")
