"""Writes shards with the libraries' own writers."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encoded(pixels, format="PNG"):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(content := io.BytesIO(), format)
    return content.getvalue()


def write_tar(path, files, format=tarfile.PAX_FORMAT):
    """`files` are pairs of a name and its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as archive:
        for name, content in files:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_shard(path, samples, rows_a_group=7):
    """Each sample is a PNG's bytes, and a mask's bytes or a list of points. The extension chooses the format."""
    has_masks = isinstance(samples[0][1], bytes)
    if path.suffix == ".tar":
        files = []
        for number, (image, label) in enumerate(samples):
            name, content = ("mask.png", label) if has_masks else ("json", json.dumps({"points": label}).encode())
            files += [(f"{number:05d}.png", image), (f"{number:05d}.{name}", content)]
        return write_tar(path, files)
    path.parent.mkdir(parents=True, exist_ok=True)
    images, labels = zip(*samples, strict=True)
    column = {"mask": labels} if has_masks else {"points": pa.array(labels, pa.list_(pa.list_(pa.float64())))}
    pq.write_table(pa.table({"image": [{"bytes": one} for one in images], **column}), path, row_group_size=rows_a_group)
    return path


def numbered(start, stop):
    """Samples whose image tells their number, with masks of three classes."""
    pixels = (np.full((8, 8, 3), [number % 256, number // 256, 7]) for number in range(start, stop))
    return [(encoded(image), encoded(np.arange(64).reshape(8, 8) % 3)) for image in pixels]


def number_of(sample):
    return int(sample["image"][0, 0, 0]) + 256 * int(sample["image"][1, 0, 0])
