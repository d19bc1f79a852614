"""`data.tile`: rasters read in windows."""

import io
from pathlib import PosixPath

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data import images, paths
from raytrain_jobs.data.label_files import starts_with
from raytrain_jobs.data.rasters import Window, _as_small_tiff
from raytrain_jobs.data.tiff import is_tiff
from tests.support import resolved, save_image, save_tiff, write

RANDOM = np.random.RandomState(0)
MASK = (np.add.outer(np.arange(100) // 7, np.arange(150) // 11) % 3).astype(np.uint8)
RGB, BANDS = RANDOM.randint(0, 256, (100, 150, 3), np.uint8), RANDOM.normal(5, 2, (5, 100, 150)).astype(np.float32)
BANDS[:, 40:60, :9] = -9999
SMOOTH = np.dstack([*np.mgrid[:100, :150], np.full((100, 150), 90)]).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [200, 30, 30], [30, 30, 200]], np.uint8)


def palette_mask(path):
    (picture := Image.fromarray(MASK)).putpalette(COLOURS.tobytes())
    save_image(path, picture)


def colour_mask(path):
    save_tiff(path, COLOURS[MASK], photometric="rgb")
    write(path.parents[2] / "label_colors.txt", "0 0 0 soil\n200 30 30 roof\n30 30 200 lake")


IMAGES = {
    "tiled": lambda path: save_tiff(path, RGB, photometric="rgb", tile=(32, 32), compression="zlib"),
    "jpeg": lambda path: save_tiff(
        path, SMOOTH, photometric="rgb", tile=(32, 32), compression="jpeg", subsampling=(1, 1)
    ),
    "alpha": lambda path: save_image(path, np.dstack([RGB, MASK * 100])),
    "bands": lambda path: save_tiff(path, BANDS, nodata=-9999, planarconfig="separate", rowsperstrip=3),
    "deep": lambda path: save_tiff(path, RGB[..., 0].astype(np.uint16) * 9),
}
MASKS = {"tiled": palette_mask, "alpha": colour_mask}


def write_scene(root, kind="tiled", splits=("train", "val")):
    for split in splits:
        IMAGES[kind](root / f"images/{split}/scene.tif")
        MASKS.get(kind, lambda path: save_tiff(path, MASK))(root / f"masks/{split}/scene.tif")
    return root


def joined(data, split, key):
    samples = data.scoring_samples(split)
    tiles = [samples.load(index)[key] for index in range(len(samples.names))]
    return torch.cat([torch.cat(tiles[start : start + 3], -1) for start in (0, 3)], -2)


@pytest.mark.parametrize("kind", IMAGES)
def test_the_windows_join_up_to_the_whole_raster_which_is_never_decoded(tmp_path, kind, monkeypatch):
    whole = resolved("segmentation", write_scene(tmp_path, kind))
    expected, scaling = whole.data.scoring_samples("val").load(0), whole.job.data.scaling
    monkeypatch.setattr(images, "MOST_PIXELS", 64 * 64)
    with pytest.raises(InputError, match=r"data\.tile=1024"):
        whole.data.scoring_samples("val").load(0)
    tiled = resolved("segmentation", tmp_path, tile=64, scaling=scaling)
    assert tiled.job.data.classes == whole.job.data.classes
    assert tiled.data.scoring_samples("val").names[4] == "scene/y000050-x000050"
    assert np.array_equal(joined(tiled.data, "val", "mask"), MASK)
    torch.testing.assert_close(joined(tiled.data, "val", "image"), expected["image"], atol=2 * (kind == "jpeg"), rtol=0)


def test_a_lone_raster_validates_on_its_last_windows(tmp_path):
    data = resolved("segmentation", write_scene(tmp_path, splits=["train"]), tile=32).data
    assert data.scoring_samples("val").names == ["scene/y000075-x000090", "scene/y000075-x000120"]
    assert len(data.training_samples().names) == 18


def test_each_point_goes_to_one_window(tmp_path):
    IMAGES["tiled"](tmp_path / "scene.tif")
    points = [[0, 0], [49.9, 49.9], [50, 50], [150, 100], [100, 20.5], *RANDOM.randint(0, 100, (20, 2)).tolist()]
    write(tmp_path / "points.csv", "image,x,y\n" + "".join(f"scene.tif,{x},{y}\n" for x, y in points))
    records = resolved("counting", tmp_path, tile=64).data.records("all")
    corners = [[left, top] for top in (0, 50) for left in (0, 50, 100)]
    back = np.concatenate([record.points + corner for record, corner in zip(records, corners, strict=True)])
    assert np.allclose(sorted(back.tolist()), sorted(points))
    assert all(record.points.min(initial=0) >= 0 and record.points.max(initial=0) <= 50 for record in records)


def test_what_cannot_be_read_in_windows_is_refused(tmp_path):
    save_tiff(write_scene(tmp_path) / "masks/val/scene.tif", MASK[:90])
    with pytest.raises(InputError, match=r"is 150 x 90, but scene\.tif is 150 x 100"):
        resolved("segmentation", tmp_path, tile=64)
    (tmp_path / "masks/val/scene.tif").unlink()
    save_image(tmp_path / "masks/val/scene.png", MASK)
    with pytest.raises(InputError, match=r"scene\.png is larger than data\.tile.*gdal_translate"):
        resolved("segmentation", tmp_path, tile=64)


def test_a_window_of_a_raster_in_a_bucket_fetches_only_a_part_of_it(s3_bucket, tmp_path, monkeypatch):
    pixels = RANDOM.randint(0, 256, (2048, 2048, 3), np.uint8)
    for folder, values in (("images", pixels), ("masks", pixels[..., 0] % 2)):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", values, tile=(256, 256))
    monkeypatch.setattr(paths, "_LEAST_RASTER_BYTES", 0)
    monkeypatch.setattr(paths._Store, "download", lambda *given: pytest.fail("fetched whole"))
    job = {"task": "segmentation", "name": "a", "data": {"root": s3_bucket.upload(tmp_path), "tile": 256}}
    samples = raytrain_jobs.tasks.build_task(job).data.records("all")
    sizes, download = [], paths._Store.download_range
    monkeypatch.setattr(paths._Store, "download_range", lambda *given: sizes.append(given[-1]) or download(*given))
    assert np.array_equal(images.read_image(samples[26].image).permute(1, 2, 0), pixels[768:1024, 512:768])
    assert 0 < sum(sizes) < pixels.nbytes / 3


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_a_mask_whose_zero_is_white_is_the_same_in_windows_and_that_is_said(tmp_path, dtype, caplog):
    write_scene(tmp_path)
    for split in ("train", "val"):
        stored = MASK == 1 if dtype is bool else (MASK == 1).astype(dtype) * 255
        save_tiff(tmp_path / f"masks/{split}/scene.tif", stored, photometric="miniswhite")
    with caplog.at_level("INFO"):
        whole, tiled = (resolved("segmentation", tmp_path, tile=tile).data for tile in (None, 64))
    assert np.array_equal(whole.scoring_samples("val").load(0)["mask"], MASK != 1)
    assert np.array_equal(joined(tiled, "val", "mask"), MASK != 1)
    assert "In scene.tif, 0 stands for white" in caplog.text


def test_channels_on_pages_of_their_own_are_not_dropped(tmp_path):
    write_scene(tmp_path)
    tifffile.imwrite(tmp_path / "images/train/scene.tif", BANDS, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match=r"scene\.tif has a page for each channel"):
        resolved("segmentation", tmp_path, tile=64)


def test_a_mask_beyond_the_limit_counts_the_lines_of_a_colour_table(tmp_path, monkeypatch):
    write(write_scene(tmp_path, "deep") / "label_colors.txt", "0 0 0 soil\n200 30 30 roof\n30 30 200 lake")
    monkeypatch.setattr(images, "MOST_PIXELS", 64 * 64)
    assert np.array_equal(joined(resolved("segmentation", tmp_path, tile=64).data, "val", "mask"), MASK)


@pytest.mark.parametrize("bytes_served", [None, 0, 3000])
def test_an_outage_of_the_store_is_not_blamed_on_the_file(tmp_path, bytes_served):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size < 0 or self.tell() + size > bytes_served:
                raise ConnectionError("down")
            return super().read(size)

    class Unreachable(PosixPath):
        def open(self, *arguments, **options):
            if bytes_served is None:
                raise ConnectionError("down")
            return Failing(PosixPath(self).read_bytes())

    path = Unreachable(write_scene(tmp_path) / "images/val/scene.tif")
    readers = [
        lambda path: _as_small_tiff(path, Window(50, 50, 100, 100)),
        read_text,
        lambda path: starts_with(path, b""),
    ]
    for read in readers + [is_tiff] * (not bytes_served):
        with pytest.raises(ConnectionError, match="down"):
            read(path)
