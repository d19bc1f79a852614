"""GeoTIFF masks, polygons, areas and counts by zone."""

import json
import math
import os

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from pycocotools.coco import COCO
from rasterio import features, warp
from rasterio.control import GroundControlPoint

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.inference import georeference
from raytrain_jobs.inference.outputs import is_prediction
from raytrain_jobs.tasks.segmentation import polygons
from tests.support import write
from tests.tasks.counting.test_points import read_rows

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
SAMPLES = {"segmentation": "images/val/val-000.png", "counting": "images/val-000.png"}


@pytest.fixture
def tile(tiny_data, tmp_path):
    """Its first ten rows have no data, and it is not square."""

    def tile(task="segmentation", **placement):
        pixels = np.array(Image.open(tiny_data(task) / SAMPLES[task]))[:90, :75].clip(1).transpose(2, 0, 1)
        pixels[:, :10], pixels[0, 20] = 0, 0
        (tmp_path / "in").mkdir(exist_ok=True)
        layout = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
        with rasterio.open(tmp_path / "in/tile.tif", "w", dtype="uint8", nodata=0, **layout, **placement) as raster:
            raster.write(pixels)
        return tmp_path / "in/tile.tif"

    return tile


def test_a_geotiff_gets_a_mask_and_polygons_that_lie_where_it_does(trained, tile, tmp_path):
    result = raytrain_jobs.predict(trained("segmentation"), tile(**UTM), out=tmp_path / "out", polygons="geojson")
    assert [file.name for file in result.files] == ["areas.csv", "tile.png"]
    expected = np.array(Image.open(result.out / "tile.png"))
    expected[:10] = 255
    with rasterio.open(result.out / "tile.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == (UTM["crs"], UTM["transform"], 255)
        assert np.array_equal(raster.read(1), expected)
    found = json.loads((result.out / "polygons/tile.geojson").read_text())["features"]
    shapes = [(warp.transform_geom(4326, 32633, one["geometry"]), one["properties"]["class_index"]) for one in found]
    assert np.array_equal(features.rasterize(shapes, expected.shape, 255, transform=UTM["transform"]), expected)
    assert sum(one["properties"]["pixels"] for one in found) == 80 * 75
    areas = [(int(row["pixels"]), float(row["square_metres"])) for row in read_rows(result.out / "areas.csv")]
    assert areas == [((expected == n).sum(), (expected == n).sum() / 4) for n in range(4)]
    assert len(np.unique(expected)) > 2

    raytrain_jobs.predict(trained("segmentation"), tile(**UTM), out=result.out)
    assert not list(result.out.glob("polygons/*")) + read_rows(result.out / "areas.csv")


@pytest.mark.parametrize(
    ("crs", "transform", "square_metres"),
    [
        # At 60 degrees north, a degree is 55,800 m along a parallel and 111,412 m along a meridian.
        ("EPSG:4326", (1e-5, 0, 10, 0, -1e-5, 60), 0.558 * 1.11412),
        ("EPSG:3857", (2, 0, 0, 0, -2, 6378137 * math.log(math.tan(math.radians(75)))), 1.003),
        ("EPSG:2263", (1, 0, 1e6, 0, -1, 2e5), 0.3048**2),
    ],
)
def test_areas_are_those_on_the_ground(trained, tile, tmp_path, crs, transform, square_metres):
    source = tile(crs=crs, transform=rasterio.Affine(*transform))
    table, *_ = raytrain_jobs.predict(trained("segmentation"), source, out=tmp_path / "out", polygons="coco").files
    total = sum(float(row["square_metres"]) for row in read_rows(table))
    assert total == pytest.approx(80 * 75 * square_metres, rel=2e-3)


def test_control_points_are_kept_and_the_input_in_the_same_folder_stays(trained, tile):
    points = [GroundControlPoint(row, column, 500 + column, 900 - row) for row, column in ((0, 0), (90, 0), (0, 75))]
    source = tile(gcps=points, crs="EPSG:32633")
    before = source.read_bytes()
    for _ in range(2):
        result = raytrain_jobs.predict(trained("segmentation"), source.parent, out=source.parent, fresh=True)
        assert (result.files, source.read_bytes()) == ([source.with_suffix(".png")], before)
    with rasterio.open(source.with_suffix(".mask.tif")) as raster:
        assert [(one.x, one.y) for one in raster.gcps[0]] == [(500, 900), (500, 810), (575, 900)]


def test_a_plain_tiff_and_a_missing_extra_give_only_the_png(trained, tile, tmp_path, monkeypatch, capsys):
    tifffile.imwrite(tmp_path / "plain.tif", np.zeros((32, 32, 3), np.uint8))
    raytrain_jobs.predict(trained("segmentation"), tmp_path / "plain.tif", out=tmp_path / "out")
    monkeypatch.setattr("raytrain_jobs.data.rasters.find_spec", lambda name: None)
    raytrain_jobs.predict(trained("segmentation"), tile(**UTM), out=tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").glob("[!.]*.*")) == ["plain.png", "tile.png"]
    assert "[geo] extra" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"--polygons needs rasterio; install .*geo"):
        raytrain_jobs.predict(trained("segmentation"), tile(**UTM), out=tmp_path / "out", polygons="coco")


def test_a_corrected_mask_or_polygon_file_is_kept(trained, tile, tmp_path):
    run, source, out = trained("segmentation"), tile(**UTM), tmp_path / "out"
    raytrain_jobs.predict(run, source, out=out, polygons="geojson")
    with rasterio.open(out / "tile.tif", "r+") as raster:
        raster.write(np.full(raster.shape, 3, np.uint8), 1)
    shapes = write(
        out / "polygons/tile.geojson", (out / "polygons/tile.geojson").read_text().replace("class 0", "soil")
    )
    with pytest.raises(InputError, match=r"tile\.geojson exists and is not an earlier prediction"):
        raytrain_jobs.predict(run, source, out=out, polygons="geojson")
    raytrain_jobs.predict(run, source, out=out)
    assert (tifffile.imread(out / "tile.tif") == 3).all()
    assert (shapes.exists(), (out / "tile.mask.tif").exists()) == (True, True)


def test_a_mask_of_many_classes_is_known_again(tile, tmp_path):
    mask = np.arange(90 * 75, dtype=np.uint16).reshape(90, 75) % 300
    place, _ = georeference.georeference_of(tile(**UTM), ImageDataSection(root="."))
    (tmp_path / "mask.tif").write_bytes(place.geotiff(mask, 65535, [[0, 0, 0]] * 300, []))
    assert [is_prediction(file) for file in (tmp_path / "mask.tif", place.path)] == [True, False]


def test_a_corrected_world_file_moves_the_mask(trained, tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", np.zeros((32, 32, 3), np.uint8))
    for left in (100, 9999):
        write(tmp_path / "plain.tfw", f"2\n0\n0\n-2\n{left + 1}\n499\n")
        raytrain_jobs.predict(trained("segmentation"), tmp_path / "plain.tif", out=tmp_path / "out")
        with rasterio.open(tmp_path / "out/plain.tif") as raster:
            assert tuple(raster.bounds) == (left, 436, left + 64, 500)


def test_a_file_that_gdal_cannot_open_still_gets_its_png(trained, tile, tmp_path, capsys):
    source = tile(**UTM).rename(tmp_path / "in" / os.fsdecode(b"caf\xe9.tif"))
    tags = [(33922, 12, 18, (0, 0, 0, 5, 9, 0, 8, 0, 0, 13, 9, 0, 0, 8, 0, 5, 1, 0))]  # control points, in no system
    tifffile.imwrite(source.with_name("tied.tif"), np.zeros((32, 32, 3), np.uint8), extratags=tags)
    result = raytrain_jobs.predict(trained("segmentation"), source.parent, out=tmp_path / "out")
    assert (len(result.files), [file.name for file in result.out.glob("*.tif")]) == (2, ["tied.tif"])
    assert "Cannot read the georeferencing of" in capsys.readouterr().err


def test_no_data_is_that_of_the_slice_and_the_bands_in_use(tmp_path):
    def missing(name, page=None, **keys):
        place, _ = georeference.georeference_of(tmp_path / name, ImageDataSection(root=".", **keys))
        return np.flatnonzero(place.missing_pixels(page).any(axis=1)).tolist()

    values, tags = np.ones((2, 6, 5), np.float32), [(33550, 12, 3, (1, 1, 0)), (33922, 12, 6, (0, 0, 0, 5, 9, 0))]
    values[0, :2], values[1, 1:4] = np.nan, np.nan
    tifffile.imwrite(tmp_path / "stack.tif", values, photometric="minisblack", extratags=tags)
    assert [missing("stack.tif", page, pages="slices") for page in (0, 1)] == [[0, 1], [1, 2, 3]]
    assert missing("stack.tif", pages="channels") == [1]
    pixels = np.full((6, 5, 4), 9, np.uint8)
    pixels[4, :, 3] = 0
    tifffile.imwrite(tmp_path / "four.tif", pixels, photometric="rgb", extrasamples=["unassalpha"], extratags=tags)
    assert (missing("four.tif"), missing("four.tif", channels=[3, 0, 1])) == ([4], [])


def test_coco_polygons_give_the_masks_back_and_earlier_images_stay(trained, tiny_data, tmp_path):
    for name in ("val-002.png", "val-000.png"):
        image = tiny_data("segmentation") / "images/val" / name
        raytrain_jobs.predict(trained("segmentation"), image, out=tmp_path, polygons="coco")
    coco = COCO(tmp_path / "coco.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["val-000.png", "val-002.png"]
    for number, image in coco.imgs.items():
        painted = sum(coco.annToMask(one) * one["category_id"] for one in coco.imgToAnns[number])
        assert np.array_equal(painted - 1, Image.open(tmp_path / image["file_name"]))
    assert [one["name"] for one in coco.cats.values()] == [f"class {n}" for n in range(4)]


def test_a_coco_polygon_with_many_holes_has_exactly_its_pixels():
    mask = (torch.rand(40, 50, generator=torch.Generator().manual_seed(0)) < 0.2).byte().numpy()
    (row,) = polygons.coco_rows(polygons.find_patches(mask, 2), ["a", "b"], mask.shape)
    coco = COCO()
    coco.imgs = {1: row}
    drawn = [coco.annToMask(one | {"image_id": 1}) for one in row["annotations"]]
    assert [one.sum() for one in drawn] == [one["area"] for one in row["annotations"]]
    assert np.array_equal(
        sum(d * (1 + one["category_id"]) for d, one in zip(drawn, row["annotations"], strict=True)), mask + 1
    )


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def zones(**polygons):
    geometries = {name: {"type": "Polygon", "coordinates": rings} for name, rings in polygons.items()}
    listed = [{"type": "Feature", "properties": {"Name": name}, "geometry": one} for name, one in geometries.items()]
    return {"type": "FeatureCollection", "features": listed}


ZONES = {
    "inner": [box(13, 21, 50, 60)],
    "outer": [box(-9, -9, 200, 200), box(13, 21, 50, 60)],
    "off": [box(80, 0, 99, 9)],
}


@pytest.mark.parametrize("kind", ["labelme", "pixels", "degrees", "metres"])
def test_each_zone_gets_the_density_of_its_pixels(trained, tile, tmp_path, kind):
    source, content = tile("counting", **UTM), zones(**ZONES)
    if kind == "pixels":
        Image.open(source).save(source := source.with_suffix(".png"))
    for geometry in (feature["geometry"] for feature in content["features"] if kind in ("degrees", "metres")):
        rings = geometry["coordinates"]
        geometry["coordinates"] = [[[500_000 + x / 2, 5_000_000 - y / 2] for x, y in ring] for ring in rings]
        geometry |= warp.transform_geom(32633, 4326, geometry) if kind == "degrees" else {}
    content |= {"crs": {"properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}} if kind == "metres" else {}
    if kind == "labelme":
        content = {"shapes": [{"label": "inner", "shape_type": "rectangle", "points": [[50, 60], [13, 21]]}]}
    file = write(tmp_path / "zones.json", content)
    counts, regions = map(
        read_rows, raytrain_jobs.predict(trained("counting"), source, out=tmp_path, regions=file).files
    )
    density = raytrain_jobs.load(trained("counting"))(source)["density"]
    inner, total = (density.repeat(8, 0).repeat(8, 1) / 64)[21:60, 13:50].sum(), float(counts[0]["count"])
    expected = {"inner": (37 * 39, inner), "outer": (90 * 75 - 37 * 39, total - inner), "off": (0, 0)}
    assert [row["region"] for row in regions] == (["inner"] if kind == "labelme" else list(expected))
    for row in regions:
        assert (int(row["pixels"]), float(row["count"])) == pytest.approx(expected[row["region"]], abs=2e-3)
    assert inner > 0.1


def test_the_edges_of_large_zones_follow_their_parallels(trained, tile, tmp_path):
    """The tile lies at 15 degrees east and 45.153 north."""
    large = {"south": [box(10, 40, 20, 45.1)], "north": [box(10, 45.1, 20, 50)], "far": [box(103, 1, 104, 2)]}
    file = write(tmp_path / "zones.json", zones(**large, world=[box(-180, -90, 180, 90)]))
    _, table = raytrain_jobs.predict(trained("counting"), tile("counting", **UTM), out=tmp_path, regions=file).files
    assert [int(row["pixels"]) for row in read_rows(table)] == [0, 90 * 75, 0, 90 * 75]


@pytest.mark.parametrize(
    ("content", "sentence"),
    [
        ([], "Cannot read the zones of"),
        (zones(), "it has none"),
        (zones(a=[[[0, 0], [1, 1]]]), "a needs three points"),
        ({"type": "Point", "coordinates": [0, 0]}, "1 is a Point"),
        (zones(a=[box(0, 0, 1, 1)]) | {"crs": {"properties": {"name": "/etc/hostname"}}}, "not a code such as EPSG"),
        (
            zones(a=[box(0, 0, 1, 1)]) | {"crs": {"properties": {"name": "EPSG:1"}}},
            "cannot be converted from .* to EPSG:1",
        ),
        (zones(a=[box(500_000, 0, 500_010, 10)]), "not in longitude and latitude; export it in EPSG:4326"),
    ],
)
def test_zones_that_cannot_be_used_are_refused(trained, tile, tmp_path, content, sentence):
    file = write(tmp_path / "zones.json", json.dumps(content))
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.predict(trained("counting"), tile("counting", **UTM), out=tmp_path / "out", regions=file)
