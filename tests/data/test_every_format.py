"""One random labelled set, written in every format, gives back the same masks, points and splits."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image

from raytrain_jobs.data.registry import formats_of
from tests import shape_files as tools
from tests.shape_files import CATEGORIES, HEIGHT, WIDTH, centre, filled, photo, split_of
from tests.shards import encoded, write_shard
from tests.support import resolved, save_image, write
from tests.tasks.counting import test_layouts as published

SEEDS = range(2)
NAMES = ["background", *CATEGORIES]


def random_set(seed):
    """Each box has a cell of a grid to itself, and odd sides, so that its centre is a pixel's. One image is empty."""
    random, labels = np.random.RandomState(seed), {}
    for number, count in enumerate([4, 3, 0, *random.randint(1, 7, 3)]):
        objects = []
        for place, cell in enumerate(random.permutation(6)[:count]):
            start = 20 * np.array([cell % 3, cell // 3]) + random.randint(0, 6, 2)
            box = [*start.tolist(), *(start + 2 * random.randint(1, 7, 2) + 1).tolist()]
            objects.append((CATEGORIES[place if place < 3 else random.randint(3)], box))
        labels[f"{number:04d}"] = objects
    return labels


def mask_of(objects):
    return sum((filled(box) * NAMES.index(name) for name, box in objects), np.zeros((HEIGHT, WIDTH))).astype(np.uint8)


def mask_files(root, labels, image, mask, values=(0, 1, 2, 3)):
    for name, objects in labels.items():
        photo(root / image.format(name=name, split=split_of(name)))
        save_image(root / mask.format(name=name, split=split_of(name)), np.array(values, np.uint8)[mask_of(objects)])


def colour_masks(root, labels):
    colours = [(0, 0, 0), (200, 0, 0), (0, 200, 9), (3, 4, 250)]
    mask_files(root, labels, "{split}/images/{name}.png", "{split}/masks/{name}.png", colours)
    lines = (f"{r} {g} {b} {name}" for (r, g, b), name in zip(colours, NAMES, strict=True))
    write(root / "label_colors.txt", "\n".join(lines))


def voc(root, labels):
    mask_files(root, labels, "JPEGImages/{name}.jpg", "SegmentationClass/{name}.png")
    for split in ("train", "val"):
        write(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(n for n in labels if split_of(n) == split))


def parquet(root, labels):
    def cell(pixels, name):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": f"{name}.png"}

    root.mkdir()
    for split in ("train", "val"):
        rows = [
            {"image": cell(np.full((HEIGHT, WIDTH, 3), 50 + int(n), np.uint8), n), "label": cell(mask_of(objects), n)}
            for n, objects in labels.items()
            if split_of(n) == split
        ]
        pq.write_table(pa.Table.from_pylist(rows), root / f"{split}-00000.parquet")


def shards(root, labels, suffix, label_of):
    for split in ("train", "val"):
        chosen = [objects for name, objects in labels.items() if split_of(name) == split]
        images = (encoded(np.full((HEIGHT, WIDTH, 3), len(split) * 20 + number)) for number in range(len(chosen)))
        write_shard(root / f"{split}-00000{suffix}", list(zip(images, map(label_of, chosen), strict=True)), 2)


def files(image, mask, values=(0, 1, 2, 3)):
    return partial(mask_files, image=image, mask=mask, values=values)


def centres(labels):
    return {name: [centre(box) for _, box in objects] for name, objects in labels.items()}


def of_points(write_points):
    return lambda root, labels: write_points(root, centres(labels))


def shanghaitech(root, labels):
    for name, points in centres(labels).items():
        photo(root / f"{split_of(name)}_data/images/{name}.jpg")
        file = write(root / f"{split_of(name)}_data/ground-truth/GT_{name}.mat", "")
        scipy.io.savemat(file, {"image_info": {"location": np.reshape(points, (-1, 2)), "number": len(points)}})


def box_tables(root, labels):
    for split in ("train", "val"):
        lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
        for name in (name for name in labels if split_of(name) == split):
            photo(root / split / f"{name}.png")
            for category, box in labels[name] or [("", [""] * 4)]:
                lines.append(",".join(map(str, [f"{name}.png", WIDTH, HEIGHT, category, *box])))
        write(root / split / "_annotations.csv", "\n".join(lines))


def point_files(root, labels, suffix):
    for name, points in centres(labels).items():
        photo(root / f"{split_of(name)}/photos/img_{name}.png")
        file = write(root / f"{split_of(name)}/marks/{name}_pts{suffix}", "")
        if suffix == ".txt":
            write(file, "".join(f"{x} {y} 1\n" for x, y in points))
        elif suffix == ".csv":
            write(file, " ,Y,X\n" + "".join(f"{n + 1},{y},{x}\n" for n, (x, y) in enumerate(points)))
        elif suffix == ".json":
            write(file, {"size": [HEIGHT, WIDTH], "cells": [{"x": x, "y": y} for x, y in points]})
        elif suffix == ".mat":
            scipy.io.savemat(file, {"dots": np.reshape(points, (-1, 2))})
        else:
            np.save(file, points)


def dots(root, labels, radius):
    for name, points in centres(labels).items():
        photo(root / split_of(name) / f"{name}cell.png")
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for x, y in np.array(points, int):
            pixels[y - radius : y + radius + 1, x - radius : x + radius + 1, 0] = 255
        save_image(root / split_of(name) / f"{name}dots.png", 255 - pixels if radius else pixels)


def kinds(format, writer, *names, **more):
    return {f"{format} {writer.__name__} {kind} {[*more]}": partial(writer, kind=kind, **more) for kind in names}


SHAPES = {
    **kinds("yolo", tools.yolo_roboflow, "box", "outline", "pose"),
    "yolo ultralytics": tools.yolo_ultralytics,
    "yolo darknet": tools.yolo_darknet,
    **kinds("labelme", tools.labelme, "polygon", "rectangle", "mask"),
    **kinds("cvat", tools.cvat, "polygon", "box", "mask"),
    **kinds("voc_xml", tools.voc_xml, "bndbox", "polygon"),
    **kinds("label_studio", tools.label_studio, "rectangle", "polygon", "brush"),
    **kinds("label_studio", tools.label_studio, "rectangle", is_minimal=True),
    **kinds("coco", tools.coco, "polygon", "flat", "pairs", "runs", "empty"),
}
MASKS = {
    **SHAPES,
    **kinds("coco_boxes", tools.coco, "box"),
    "folders": files("images/{split}/{name}.png", "masks/{split}/{name}_mask.png"),
    "folders colours": colour_masks,
    "paired": files("{split}/{name}.jpg", "{split}/{name}_mask.png"),
    "camvid": files("{split}/{name}.png", "{split}annot/{name}.png"),
    "ade20k": files("images/{split}/ADE_{name}.jpg", "annotations/{split}/ADE_{name}.png", (1, 2, 3, 4)),
    "cityscapes": files(
        "leftImg8bit/{split}/ulm/{name}_leftImg8bit.png",
        "gtFine/{split}/ulm/{name}_gtFine_labelIds.png",
        (7, 8, 11, 12),
    ),
    "voc": voc,
    "parquet": parquet,
    "webdataset": partial(shards, suffix=".tar", label_of=lambda objects: encoded(mask_of(objects))),
}
UNSPLIT = {one.__name__.replace("_", " "): of_points(one) for one in published.WRITERS}
POINTS = {
    **SHAPES,
    **UNSPLIT,
    **kinds("coco", tools.coco, "box"),
    **kinds("labelme", tools.labelme, "point"),
    **kinds("cvat", tools.cvat, "points"),
    **kinds("label_studio", tools.label_studio, "keypoint"),
    **{f"point_files {one}": partial(point_files, suffix=one) for one in (".txt", ".csv", ".json", ".mat", ".npy")},
    **{f"dots {radius}": partial(dots, radius=radius) for radius in (0, 1)},
    "shanghaitech": shanghaitech,
    "table": box_tables,
    **{
        name: partial(shards, suffix=suffix, label_of=lambda objects: [centre(box) for _, box in objects])
        for name, suffix in (("parquet", ".parquet"), ("webdataset", ".tar"))
    },
}


def read_back(task, case, writer, root, seed):
    """The set, and what is read of it, both in the order of the splits."""
    writer(root, labels := random_set(seed))
    data = resolved(task, root).data
    assert data.layout.format == case.split()[0]
    if case in UNSPLIT and task == "counting":
        return labels, [data.load_record(record) for record in data.records("all")], data
    assert len(data.records("val")) == 1
    labels = dict(sorted(labels.items(), key=lambda item: split_of(item[0])))
    return labels, [data.load_record(one) for split in ("train", "val") for one in data.records(split)], data


@pytest.mark.parametrize("case", MASKS)
def test_the_same_masks_come_back(tmp_path, case):
    for seed in SEEDS:
        labels, samples, data = read_back("segmentation", case, MASKS[case], tmp_path / f"set {seed}", seed)
        assert np.array_equal([one["mask"] for one in samples], [mask_of(objects) for objects in labels.values()])
        assert case not in SHAPES or data.job.data.classes == NAMES


@pytest.mark.parametrize("case", POINTS)
def test_the_same_points_come_back(tmp_path, case):
    for seed in SEEDS:
        labels, samples, data = read_back("counting", case, POINTS[case], root := tmp_path / f"set {seed}", seed)
        found = [sorted(sample["points"].double().numpy().round(3).tolist()) for sample in samples]
        assert found == [sorted(points) for points in centres(labels).values()]
        used = {*data.layout.sources, *(record.image for record in data.records("all"))}
        unused = {path.name for path in Path(root).rglob("*.*")} - {path.name for path in used}
        assert unused <= {"README.roboflow.txt", "test.txt", "5000.jpg"}


@pytest.mark.parametrize(("task", "cases"), [("segmentation", MASKS), ("counting", POINTS)])
def test_no_format_is_missing_here(task, cases):
    built_in = {name for name, format in formats_of(task).items() if format.read.__module__.startswith("raytrain_jobs")}
    assert built_in == {case.split()[0] for case in cases}
