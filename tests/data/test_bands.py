"""Images of any bands and type, from the file to a prediction."""

import cv2
import numpy as np
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image, ImageOps

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.data.images import as_stored, upright
from raytrain_jobs.models.backbones import Backbone
from tests.support import resolved, save_image, save_tiff, write

MASK = np.repeat(np.arange(3, dtype=np.uint8), 4)[None].repeat(6, 0)
NOISE = np.random.RandomState(0).rand(8, 6, 12)


def folder(root, save, suffix="tif"):
    for name in ("train/a", "train/b", "val/c"):
        (path := root / f"images/{name}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        save(path)
        save_image(root / f"masks/{name}.png", MASK)
    return root


def first_image(task):
    return task.data.scoring_samples("val").load(0)["image"]


@pytest.mark.parametrize(
    ("count", "dtype", "arrange", "options"),
    [
        (8, "uint16", (1, 2, 0), {"planarconfig": "contig"}),
        (4, "uint8", (1, 2, 0), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (2, "float32", (0, 1, 2), {"planarconfig": "separate", "compression": "lzw", "predictor": True}),
        (3, "int16", (0, 1, 2), {"planarconfig": "separate", "tile": (16, 16), "byteorder": ">"}),
        (5, "float64", (0, 1, 2), {}),  # a page each
        (2, "uint16", (0, 1, 2), {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_each_band_arrives_scaled_by_the_training_data(tmp_path, count, dtype, arrange, options):
    bands = (NOISE[:count] * 25 * np.arange(1, count + 1)[:, None, None]).astype(dtype)
    task = resolved("segmentation", folder(tmp_path, lambda path: save_tiff(path, bands.transpose(arrange), **options)))
    low, high = np.array(task.job.data.scaling).T[:, :, None, None]
    np.testing.assert_allclose(high.ravel(), bands.max(axis=(1, 2)), rtol=0.05)
    np.testing.assert_allclose(first_image(task), (bands - low) / (high - low) * 255, atol=0.2)
    picked = resolved("segmentation", tmp_path, channels=[1, 0])
    assert first_image(picked).tolist() == first_image(task)[[1, 0]].tolist()
    with pytest.raises(InputError, match=f"the images have {count} bands; count them from 0"):
        resolved("segmentation", tmp_path, channels=[count])


@pytest.mark.parametrize("bands", [1, 3])
def test_close_16_bit_values_stay_apart(tmp_path, bands):
    values = np.dstack([7900 + 60 * MASK.astype(np.uint16)] * bands)
    task = resolved("segmentation", folder(tmp_path, lambda path: cv2.imwrite(str(path), values), "png"))
    assert first_image(task)[:, 0, ::4].tolist() == [[0, 127.5, 255]] * 3


def test_rare_hot_objects_stay_apart(tmp_path):
    values = np.float32([[0, 1e3, 1e6, 3e38]])
    image = first_image(
        resolved(
            "segmentation", folder(tmp_path, lambda p: save_tiff(p, values.repeat(3, 1).repeat(6, 0))), scaling=[[0, 1]]
        )
    )
    assert (image[0, 0, ::3].half().diff() > 100).all() and image.half().isfinite().all()


def test_16_bit_photographs_are_read_as_before(tmp_path):
    values = (255 * NOISE[0]).astype(np.uint16)
    task = resolved("segmentation", folder(tmp_path, lambda path: save_image(path, values * 257), "png"))
    assert (task.job.data.scaling, first_image(task)[0].tolist()) == (None, values.tolist())


@pytest.mark.parametrize(("mark", "tag", "data"), [(np.nan, None, {}), (-9999, -9999, {}), (-5, None, {"nodata": -5})])
def test_missing_values_do_not_bear_on_the_scaling(tmp_path, mark, tag, data):
    values = np.where(MASK == 1, mark, MASK + 10.0).astype(np.float32)
    task = resolved("segmentation", folder(tmp_path, lambda path: save_tiff(path, values, tag)), **data)
    assert (task.job.data.scaling, first_image(task)[0, 0, ::4].tolist()) == ([[10, 12]], [0, 116, 255])


def test_transparency_is_said_and_can_be_a_band(tmp_path, caplog):
    caplog.set_level("INFO")
    pixels = (255 * NOISE[:4]).astype(np.uint8).transpose(1, 2, 0)
    folder(tmp_path, lambda path: save_image(path, pixels), "png")
    assert first_image(resolved("segmentation", tmp_path)).tolist() == pixels.transpose(2, 0, 1)[:3].tolist()
    assert "'data.channels=[0, 1, 2, 3]' makes it a band" in caplog.text
    assert len(first_image(resolved("segmentation", tmp_path, channels=[0, 1, 2, 3]))) == 4


def test_a_file_with_other_bands_is_named(tmp_path):
    folder(tmp_path, lambda path: save_tiff(path, NOISE, planarconfig="separate"))
    save_tiff(tmp_path / "images/val/c.tif", NOISE[:7], planarconfig="separate")
    with pytest.raises(InputError, match=r"c\.tif has 7 bands, and this job's images have 8"):
        resolved("segmentation", tmp_path)


def test_pages_are_slices_where_the_mask_has_as_many_and_a_stack_stays_on_one_side(tmp_path):
    for stack in range(3):
        save_tiff(tmp_path / f"images/v{stack}.tif", np.stack([MASK * 0 + 10 * stack + page for page in range(8)]))
        save_tiff(tmp_path / f"masks/v{stack}.tif", np.stack([np.roll(MASK, page) for page in range(8)]))
    task = resolved("segmentation", tmp_path)
    train, val = (task.data.scoring_samples(split) for split in ("train", "val"))
    assert (len(train.names), len(val.names), len({name[:2] for name in val.names})) == (16, 8, 1)
    assert val.load(5)["image"].unique().tolist() == [10 * int(val.names[5][1]) + 5]
    assert val.load(5)["mask"].tolist() == np.roll(MASK, 5).tolist()
    assert len(task.data.scoring_samples("all").names) == 24
    assert len(resolved("segmentation", tmp_path, pages="first").data.scoring_samples("all").names) == 3
    for name in ("images/v1", "images/v2", "masks/v1", "masks/v2"):
        (tmp_path / f"{name}.tif").unlink()
    assert resolved("segmentation", tmp_path, val_fraction=0.25).data.scoring_samples("val").names == [
        "v0/0006",
        "v0/0007",
    ]
    save_tiff(tmp_path / "images/v0.tif", np.stack([MASK] * 7))
    with pytest.raises(InputError, match=r"v0\.tif has 8 pages, and v0\.tif has 7"):
        resolved("segmentation", tmp_path)


def test_a_mask_of_several_bands_is_a_stack_or_is_refused(tmp_path):
    for name in "ab":
        save_tiff(tmp_path / f"images/{name}.tif", np.stack([MASK + page for page in range(6)]), imagej=True)
        save_tiff(tmp_path / f"masks/{name}.tif", np.stack([np.roll(MASK, page) for page in range(6)]), imagej=True)
    sample = resolved("segmentation", tmp_path).data.scoring_samples("val").load(4)
    assert (sample["image"][0].tolist(), sample["mask"].tolist()) == ((MASK + 4).tolist(), np.roll(MASK, 4).tolist())
    save_tiff(tmp_path / "masks/a.tif", np.stack([MASK == 1, MASK == 2]).astype(np.uint8), imagej=True)
    with pytest.raises(InputError, match=r"a\.tif has 2 bands, perhaps one for each class"):
        resolved("segmentation", tmp_path)


def test_one_file_with_a_second_page_is_named_and_changes_no_other(tmp_path, caplog):
    folder(tmp_path, lambda path: save_tiff(path, np.stack([MASK] * (1 + (path.stem == "a")))))
    assert first_image(resolved("segmentation", tmp_path))[0].tolist() == MASK.tolist()
    assert "(data.pages): a.tif" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_are_pillows(orientation):
    (image := Image.fromarray(stored := (255 * NOISE[0]).astype(np.uint8))).getexif()[274] = orientation
    assert upright(stored, orientation).tolist() == np.array(ImageOps.exif_transpose(image)).tolist()
    assert as_stored(upright(stored, orientation), orientation).tolist() == stored.tolist()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_half_turn_is_said_and_a_key_chooses(tmp_path, suffix, caplog):
    (exif := Image.Exif())[274] = 3
    folder(tmp_path, lambda path: save_image(path, MASK, exif=exif), suffix)
    assert first_image(resolved("segmentation", tmp_path, exif="ignore"))[0].tolist() == MASK.tolist()
    assert "data.exif" not in caplog.text
    assert first_image(resolved("segmentation", tmp_path))[0].tolist() == MASK[:, ::-1].tolist()
    assert "set data.exif=ignore" in caplog.text


def test_a_pretrained_stem_answers_equal_bands_as_it_does_grey(tmp_path, monkeypatch):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    create, source = timm.create_model, {"file": str(tmp_path / "weights.pt")}
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k | {"pretrained_cfg_overlay": source}))
    rgb, six = (Backbone("test_resnet", True, 32, 32, bands=bands).eval() for bands in (3, 6))
    grey = torch.rand(1, 1, 64, 64)
    torch.testing.assert_close(six(grey.expand(1, 6, -1, -1)), rgb(grey.expand(1, 3, -1, -1)), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_predict_load_and_onnx_take_the_files_own_values(trained, tiny_data, tmp_path):
    run, stack = trained("bands"), tiny_data("bands") / "images/0.tif"
    files = raytrain_jobs.predict(run, stack, out=tmp_path / "out", probabilities=True).files
    assert [file.relative_to(tmp_path).as_posix() for file in files] == [f"out/0/000{page}.png" for page in range(4)]
    written, values = np.load(tmp_path / "out/probabilities/0/0002.npy"), tifffile.imread(stack)[2].transpose(1, 2, 0)
    assert written[1].std() > 0.01
    np.testing.assert_allclose(raytrain_jobs.load(run)(values)["probabilities"], written, atol=1e-3)
    graph = raytrain_jobs.export(run, format="onnx", out=tmp_path).files[0]
    found = onnxruntime.InferenceSession(graph).run(["probabilities"], {"image": np.ascontiguousarray(values[None])})
    np.testing.assert_allclose(found[0][0], written, atol=2e-3)
    with pytest.raises(InputError, match="has 3 bands, and this job's images have 5"):
        raytrain_jobs.load(run)(Image.new("RGB", (48, 48)))
    with pytest.raises(InputError, match=r"has 5 bands.*'data\.channels=\[0, 1, 2\]'"):
        raytrain_jobs.predict(trained("segmentation"), stack, out=tmp_path / "other")


def test_counting_trains_and_predicts_on_two_bands(tiny_job, tmp_path):
    for number in range(4):
        save_tiff(tmp_path / f"data/{number}.tif", np.random.RandomState(number).rand(2, 64, 64))
    write(
        tmp_path / "data/points.csv", "image,x,y\n" + "".join(f"{number}.tif,9,{9 + number}\n" for number in range(4))
    )
    always = [f"data.augment.{key}_probability=1" for key in ("color_jitter", "blur", "noise")]
    result = raytrain_jobs.train(tiny_job("counting"), f"data.root={tmp_path / 'data'}", "train.steps=2", *always)
    model = raytrain_jobs.load(result.run)
    assert (model.job["data"]["pages"], len(model.job["data"]["scaling"])) == ("channels", 2)
    name = raytrain_jobs.eval(result.run).worst[0]
    assert model(tmp_path / "data" / name["sample"])["count"] == pytest.approx(name["predicted"], abs=1e-3)
