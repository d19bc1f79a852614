"""Folders that no data set's authors laid out, and masks that mean what their makers thought."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.tasks.segmentation.class_tables import read_colour_table
from tests.support import resolved, save_image, save_tiff, write

COLOURS = np.array([(0, 0, 0), (48, 112, 32), (176, 112, 32)], np.uint8)


@pytest.fixture(autouse=True)
def _hear_assumptions(caplog):
    caplog.set_level("INFO")


def classes(number):
    mask = np.zeros((24, 32), np.uint8)
    mask[2:10, number % 20 : number % 20 + 8], mask[14:22, 20 - number % 20 : 28 - number % 20] = 1, 2
    return mask


def photo(number):
    return np.random.RandomState(number).randint(256, size=(24, 32, 3), dtype=np.uint8)


def lay_out(root, image="images/{n}.png", mask="masks/{n}.png", draw=classes, count=6):
    for n in range(count):
        names = {"n": n, "site": n // 2, "split": "valid" if n == 0 else "train"}
        save_image(root / image.format(**names), photo(n))
        save_image(root / mask.format(**names), draw(n))
    return root


def masks_of(task):
    """By the number of the photo that each comes with."""
    samples, photos = task.data.scoring_samples("all"), np.stack([photo(n) for n in range(24)]).mean(-1)
    loaded = map(samples.load, range(len(samples.names)))
    return {
        abs(photos - one["image"].float().mean(0).numpy()).sum((1, 2)).argmin(): one["mask"].tolist() for one in loaded
    }


def expected(draw=classes, count=6):
    return {n: draw(n).astype(int).tolist() for n in range(count)}


def keys_in(text):
    """The overrides that a message quotes."""
    return dict(shlex.split(key)[0].removeprefix("data.").split("=") for key in re.findall(r"'data\.\w+=.*?'", text))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{n}.png", "{n}_mask.png"),
        ("{split}/a{n}_jpg.rf.0{n}.jpg", "{split}/a{n}_jpg.rf.0{n}_mask.png"),
        ("scan {n}.jpg", "scan {n}.png"),
        ("all/img00{n}.png", "all/gt{n}.png"),
        ("{n}_sat.jpg", "{n}_roads.png"),
        ("Tile {site}/images/part_{n}.jpg", "Tile {site}/masks/part_{n}.png"),
        ("patient{n}/image.png", "patient{n}/label.png"),
        ("P{site}/P{site}_{n}.tif", "P{site}/P{site}_{n}_mask.tif"),
        ("images/{n}.png", "masks/semantic/{n}.png"),
        ("images/{n}.png", "images/masks/{n}.png"),
        ("images/{n}.png", "masks/{n}/label.png"),
        ("images/{split}/img_{n}.png", "masks/{split}/mask_{n}.png"),
        ("mri-segmentation/P/{n}.tif", "mri-segmentation/P/{n}_mask.tif"),
        ("Image_{n}L.jpg", "Image_{n}L_1stHO.png"),
        ("seg data/A/{n}.png", "seg data/B/{n}.png"),
    ],
)
def test_images_and_masks_are_found_wherever_they_lie(tmp_path, image, mask):
    task = resolved("segmentation", lay_out(tmp_path, image, mask))
    assert masks_of(task) == expected()
    assert "split" not in image or len(task.data.layout.splits["val"]) == 1


def test_a_file_without_a_partner_pairs_with_no_other(tmp_path, caplog):
    lay_out(tmp_path, "{n}_photo.png", "{n}_gt.png")
    (tmp_path / "4_gt.png").unlink()
    (tmp_path / "5_photo.png").unlink()
    assert masks_of(resolved("segmentation", tmp_path)) == expected(count=4)
    assert "for want of a mask: 4_photo.png" in caplog.text
    assert "for want of an image: 5_gt.png" in caplog.text


@pytest.mark.parametrize("folder", ["1st_manual", "vessels"])
def test_fields_of_view_are_not_taken_for_labels(tmp_path, folder, caplog):
    disc = 255 * (np.hypot(*np.mgrid[-12:12, -16:16]) < 12).astype(np.uint8)
    root = lay_out(tmp_path / "data", "{split}/images/{n}_eye.png", f"{{split}}/{folder}/{{n}}_first.png")
    lay_out(root, "{split}/images/{n}_eye.png", "{split}/mask/{n}_eye_mask.gif", lambda n: disc)
    said = " ".join(raytrain_jobs.init("segmentation", root, out=tmp_path / "job.yaml").assumptions)
    assert f"masks: '**/{folder}/**'" in (tmp_path / "job.yaml").read_text()
    assert "as a field of view is" in said
    assert masks_of(resolved("segmentation", root)) == expected()
    assert masks_of(resolved("segmentation", root, format="folders")) == expected(lambda n: disc // 255)
    assert "perhaps no labels ('data.masks=" in caplog.text
    assert masks_of(resolved("segmentation", root, **keys_in(said))) == expected(lambda n: disc // 255)


@pytest.mark.parametrize(
    ("image", "first", "second", "data"),
    [
        ("a ({n}).png", "a ({n})_mask.png", "a ({n})_mask_1.png", {}),
        ("x{n}/images/x{n}.png", "x{n}/masks/{n}7f{site}.png", "x{n}/masks/9{n}1{site}.png", {}),
        ("scans/{n}.png", "masks/left/{n}.png", "masks/right/{n}.png", {"masks": "masks"}),
    ],
)
def test_several_masks_of_an_image_are_joined(tmp_path, image, first, second, data):
    lay_out(tmp_path, image, first, lambda n: binary(n) * (classes(n) == 1))
    lay_out(
        tmp_path, image, second, lambda n: binary(n) * (classes(n) == 2) * (n < 2), count=2 if "_1" in second else 6
    )
    both = expected(lambda n: (classes(n) == 1) | (classes(n) == 2) * (n < 2))
    assert masks_of(resolved("segmentation", tmp_path, **data)) == both


def test_masks_are_not_taken_for_images_nor_pictures_for_masks(tmp_path):
    lay_out(tmp_path, "img/p{n}.png", "masks_machine/p{n}.png")
    lay_out(tmp_path, "img/p{n}.png", "masks_human/p{n}.png", lambda n: np.hstack([classes(n)] * 2))
    lay_out(tmp_path / "copy", "img/p{n}.png", "gt/p{n}.tif")
    assert masks_of(resolved("segmentation", tmp_path, images="copy")) == expected()
    shutil.rmtree(tmp_path / "copy")
    assert masks_of(resolved("segmentation", tmp_path)) == expected()


def test_a_split_may_be_the_start_of_a_name(tmp_path):
    for split in ("train", "val", "test"):
        lay_out(tmp_path / f"{split}crop", split[1] + "{n}.jpg", split[1] + "{n}.png", count=3)
    splits = resolved("segmentation", tmp_path).data.splits
    assert {split: records[0].name[:3] for split, records in splits.items()} == {
        "train": "tra",
        "val": "val",
        "test": "tes",
    }


def test_a_second_observer_is_said_with_the_key_that_takes_them(tmp_path, caplog):
    lay_out(lay_out(tmp_path), mask="observer 2/{n}.png", draw=lambda n: classes(n + 1))
    assert masks_of(resolved("segmentation", tmp_path)) == expected()
    assert masks_of(resolved("segmentation", tmp_path, **keys_in(caplog.text))) == expected(lambda n: classes(n + 1))


def test_two_sets_of_images_are_asked_about(tmp_path):
    lay_out(tmp_path, "S1/x{n}_S1Hand.png", "Labels/x{n}_LabelHand.png")
    lay_out(tmp_path, "S2/x{n}_S2Hand.png", "Labels/x{n}_LabelHand.png")
    with pytest.raises(InputError, match=r"2 sets of images.*S1.* or .*S2") as refusal:
        resolved("segmentation", tmp_path)
    task = resolved("segmentation", tmp_path, **keys_in(str(refusal.value)))
    assert (masks_of(task), task.data.records("val")[0].image.parent.name) == (expected(), "S2")
    assert raytrain_jobs.init("segmentation", tmp_path, "data.images=**/S1/**", out=tmp_path / "job.yaml").faults == 0
    with pytest.raises(InputError, match=r"data\.masks has 'x\*', which is not in .*; try '\*\*/x\*'"):
        resolved("segmentation", tmp_path, masks="x*")


def test_init_and_check_account_for_every_file(tmp_path):
    root = lay_out(tmp_path / "data", "{split}/images/{n}.png", "{split}/masks/{n}.png")
    write(root / "classes.txt", "a\nb\nc")
    for name in ("notes.txt", *(f"depth/{n}.exr" for n in range(5))):
        write(root / name, "other")
    said = raytrain_jobs.init("segmentation", root, out=tmp_path / "job.yaml").assumptions
    account = [
        "Used as train images: 5 .png files in train/images/.",
        "Used as val images: valid/images/0.png.",
        "Used as labels: 5 .png files in train/masks/, classes.txt, valid/masks/0.png.",
        "Passed over: 5 .exr files in depth/, notes.txt. To use others, see data.format, data.images, data.masks and "
        "data.labels.",
    ]
    assert "so this is a U-Net" in said.pop()  # only init chooses a recipe
    assert said[-4:] == raytrain_jobs.check(tmp_path / "job.yaml", out=tmp_path / "a.png").assumptions[-4:] == account


def binary(n):
    return 255 * (classes(n) > 0).astype(np.uint8)


def test_a_few_stray_values_do_not_make_the_foreground_void(tmp_path, caplog):
    lay_out(
        tmp_path,
        draw=lambda n: binary(n) + (np.eye(24, 32, dtype=np.uint8) * {5: 2, 17: 1}.get(n, 0)) * (binary(n) == 0),
        count=24,
    )
    assert masks_of(resolved("segmentation", tmp_path)) == expected(lambda n: binary(n) // 255, 24)
    assert "(data.mask_values): 17.png, 5.png." in caplog.text or "(data.mask_values): 5.png, 17.png." in caplog.text


def test_a_few_masks_of_ones_among_white_ones_are_foreground_too(tmp_path, caplog):
    task = resolved("segmentation", lay_out(tmp_path, draw=lambda n: binary(n) // (255 if n == 3 else 1)))
    assert masks_of(task) == expected(lambda n: binary(n) // 255)
    assert "both are the foreground (data.mask_values): 3.png" in caplog.text


def test_a_few_white_masks_among_numbered_ones_are_named(tmp_path, caplog):
    task = resolved("segmentation", lay_out(tmp_path, draw=lambda n: binary(n) // (1 if n == 3 else 255), count=12))
    assert (task.job.data.mask_values, len(task.job.data.classes)) == ("index", 2)
    assert re.search(r"Only 0 and 255, which is read as void.*: 3\.png\.", caplog.text)


@pytest.mark.parametrize(("step", "stray", "key"), [(1, 7, "data.classes"), (100, 77, "data.mask_values")])
def test_one_odd_mask_adds_no_class(tmp_path, step, stray, key):
    lay_out(
        tmp_path, draw=lambda n: np.where((n == 3) & np.eye(24, 32, dtype=bool), stray, step * classes(n)), count=12
    )
    with pytest.raises(InputError, match=rf"3\.png has the value {stray}, which is neither one of the 3 .*{key}"):
        resolved("segmentation", tmp_path)


def test_numbered_objects_are_said_and_can_be_one_class(tmp_path, caplog):
    resolved(
        "segmentation",
        lay_out(tmp_path, draw=lambda n: (classes(0) == 1) * np.minimum(np.arange(32) + 1, n + 1).astype(np.uint8)),
    )
    assert "as if it numbered objects (data.mask_values=nonzero" in caplog.text
    assert masks_of(resolved("segmentation", tmp_path, mask_values="nonzero")) == expected(lambda n: classes(0) == 1)


def test_blended_colours_are_not_proposed_and_red_jpegs_can_be_binary(tmp_path):
    lay_out(tmp_path / "a", draw=lambda n: Image.fromarray(COLOURS[classes(n)]).filter(ImageFilter.BoxBlur(0.5)))
    task = resolved("segmentation", tmp_path / "a", unknown_colors="ignore")
    assert task.job.data.mask_values == ["#000000", "#307020", "#b07020"]
    lay_out(tmp_path / "b", mask="masks/{n}.jpg", draw=lambda n: np.dstack([binary(n), 0 * binary(n), 0 * binary(n)]))
    with pytest.raises(InputError, match=r"set data\.mask_values=binary"):
        resolved("segmentation", tmp_path / "b")
    found = masks_of(resolved("segmentation", tmp_path / "b", mask_values="binary"))
    assert (np.array(found[0]) == binary(0) // 255).mean() > 0.95


def test_greys_from_resizing_are_no_classes_but_a_grey_ring_is(tmp_path):
    def halved(n):
        return np.array(
            Image.fromarray(255 * (np.hypot(*np.mgrid[-24:24, -20 - n : 44 - n]) < 15).astype(np.uint8)).reduce(2)
        )

    def ringed(n):
        return (85 * (3 - np.hypot(*np.mgrid[-12:12, -12 - n : 20 - n]) // 4).clip(0)).astype(np.uint8)

    assert masks_of(resolved("segmentation", lay_out(tmp_path / "a", draw=halved))) == expected(
        lambda n: halved(n) > 127
    )
    assert masks_of(resolved("segmentation", lay_out(tmp_path / "b", draw=ringed))) == expected(
        lambda n: ringed(n) // 85
    )


@pytest.mark.parametrize("paint", [(255, 255, 255), (0, 0, 0), (255, 0, 0)])
def test_masks_in_the_alpha_channel(tmp_path, paint):
    lay_out(tmp_path, draw=lambda n: np.dstack([np.full((24, 32, 3), paint, np.uint8), binary(n) * (n > 0)]))
    assert masks_of(resolved("segmentation", tmp_path)) == expected(lambda n: binary(n) // 255 * (n > 0))


@pytest.mark.parametrize(
    ("dtype", "mark", "tag"), [("int16", -9999, None), ("float32", np.nan, None), ("int8", -1, 0), ("int64", 99, 99)]
)
def test_no_data_in_masks_is_ignored(tmp_path, dtype, mark, tag):
    for n in range(6):
        save_image(tmp_path / f"images/{n}.png", photo(n))
        save_tiff(
            tmp_path / f"masks/{n}.tif", np.where(np.eye(24, 32), mark, classes(n).astype(dtype)).astype(dtype), tag
        )
    assert masks_of(resolved("segmentation", tmp_path)) == expected(
        lambda n: np.where(np.eye(24, 32), -1, classes(n).astype(int))
    )


@pytest.mark.parametrize(
    "text",
    [
        "128 128 128 255 Sky\n0 0 0 255 Void\n",
        "Sky,128,128,128,255\r\nVoid,0,0,0,255\r\n",
        '"Sky","128","128","128","255"\n"Void","0","0","0","255"\n',
        "1 128 128 128 Sky\n2 0 0 0 Void\n",
    ],
)
def test_a_colour_table_may_have_an_opacity_or_a_number(tmp_path, text):
    assert read_colour_table(write(tmp_path / "table", text)) == {(128, 128, 128): "Sky", (0, 0, 0): "Void"}


@pytest.mark.parametrize(
    "table",
    [
        {"ground": [0, 0, 0], "bolt": [48, 112, 32], "nut": [176, 112, 32]},
        {"#000000": "ground", "#307020": "bolt", "(176, 112, 32)": "nut"},
        {
            "classes": [
                {"title": t, "color": c} for t, c in (("ground", "#000000"), ("bolt", "#307020"), ("nut", "#B07020"))
            ]
        },
    ],
)
def test_a_colour_table_as_json(tmp_path, table):
    write(lay_out(tmp_path, draw=lambda n: COLOURS[classes(n)]) / "meta.json", json.dumps(table))
    task = resolved("segmentation", tmp_path)
    assert (task.job.data.classes, masks_of(task)) == (["ground", "bolt", "nut"], expected())


@pytest.mark.parametrize("table", [None, "0 0 0 ground\n1 2 3 bolt\n4 5 6 nut"])
def test_colours_without_a_table_that_fits_get_one_proposed(tmp_path, table, caplog):
    lay_out(tmp_path, draw=lambda n: COLOURS[classes(n)])
    if table:
        write(tmp_path / "label_colors.txt", table)
    task = resolved("segmentation", tmp_path)
    assert (task.job.data.mask_values, masks_of(task)) == (["#000000", "#307020", "#b07020"], expected())
    assert ("none of its colours: label_colors.txt" in caplog.text) == bool(table)
    two = {"mask_values": ["#B07020", "#000000"]}
    with pytest.raises(InputError, match=r"lacks: #307020; add them, or set data\.unknown_colors=ignore"):
        resolved("segmentation", tmp_path, **two)
    chosen = resolved("segmentation", tmp_path, **two, unknown_colors="ignore")
    assert masks_of(chosen) == expected(lambda n: np.array([1, -1, 0])[classes(n)])


def test_a_colour_with_an_exponent_is_refused_and_not_taken_for_a_name(tmp_path):
    with pytest.raises(InputError, match="line 1, has a number with an exponent"):
        read_colour_table(write(tmp_path / "table", "Sky,1.28E+02,128,128,255\nRoad,1.28E+02,64,128,255\n"))


def test_roboflows_masks_bring_their_classes(tmp_path):
    lay_out(tmp_path, "{split}/a{n}_jpg.rf.0.jpg", "{split}/a{n}_jpg.rf.0_mask.png")
    for split in ("train", "valid"):
        write(tmp_path / split / "_classes.csv", "Class;Pixel Value;Note\nbackground;0;\nnut;2;new\nbolt;1;")
    assert resolved("segmentation", tmp_path).job.data.classes == ["background", "bolt", "nut"]


CITYSCAPES = ("leftImg8bit/{split}/x/{n}_leftImg8bit.png", "gtFine/{split}/x/{n}_gtFine_labelIds.png")


@pytest.mark.parametrize(
    ("places", "draw"),
    [(("train/{n}.png", "trainannot/{n}.png"), lambda n: COLOURS[classes(n)]), (CITYSCAPES, classes)],
)
def test_a_published_layout_takes_the_users_own_table(tmp_path, places, draw):
    write(lay_out(tmp_path, *places, draw) / "label_colors.txt", "0 0 0 ground\n48 112 32 bolt\n176 112 32 nut")
    for given in ({}, {"classes": ["ground", "bolt", "nut"]}):
        task = resolved("segmentation", tmp_path, **given)
        assert (task.job.data.classes, masks_of(task)) == (["ground", "bolt", "nut"], expected())


@pytest.mark.parametrize("count", [3, 19])
def test_cityscapes_train_ids_are_read_where_the_classes_fit_them(tmp_path, count):
    lay_out(tmp_path, *CITYSCAPES, lambda n: classes(n) + 20)
    lay_out(tmp_path, CITYSCAPES[0], CITYSCAPES[1].replace("Ids", "TrainIds"))
    assert masks_of(resolved("segmentation", tmp_path, classes=count)) == expected()


def sides(task):
    return [task.data.scoring_samples(split).names for split in ("train", "val")]


def test_copies_and_duplicates_stay_on_one_side(tmp_path):
    for n in range(24):
        for name, seed in ((f"{n}_jpg.rf.a", n), (f"{n}_jpg.rf.b", 100 + n), (f"{n}_again", n)):
            save_image(tmp_path / f"images/{name}.png", photo(seed))
            save_image(tmp_path / f"masks/{name}.png", classes(n))

    def shared(**data):
        train, val = sides(resolved("segmentation", tmp_path, val_fraction=0.5, **data))
        assert len(val) > 9
        return {name.split("_")[0] for name in train} & {name.split("_")[0] for name in val}

    assert not shared()
    assert shared(keep_together=["copies"]) and shared(keep_together=["duplicates"])


def test_a_patients_folder_stays_on_one_side(tmp_path):
    lay_out(tmp_path, "P{site}/{n}.png", "P{site}/{n}_mask.png", count=20)
    train, val = sides(resolved("segmentation", tmp_path, val_fraction=0.5))
    assert not {name[:2] for name in train} & {name[:2] for name in val}


def test_copies_in_the_users_own_splits_are_warned_of(tmp_path, caplog):
    resolved("segmentation", lay_out(tmp_path, "{split}/{site}.rf.{n}.jpg", "{split}/{site}.rf.{n}_mask.png"))
    assert re.search(r"Copies of the same photograph are in train and val.*: 0\.rf\.0\.jpg\.", caplog.text)


def test_faulty_samples_are_skipped_listed_and_limited(tiny_job, tmp_path):
    root = lay_out(tmp_path / "data", count=30)
    write(root / "images/3.png", (root / "images/3.png").read_bytes()[:200])  # its header is whole
    save_image(root / "masks/7.png", classes(7)[1:])
    save_image(root / "masks/7_mask.png", classes(7))
    save_image(root / "masks/9.png", classes(9) * 40)
    job = tiny_job("segmentation"), f"data.root={root}", "train.steps=2"
    with pytest.raises(InputError, match=r"7\.png is 32 x 23"):
        raytrain_jobs.train(*job)
    run = raytrain_jobs.train(*job, "data.skip_faulty=true").run
    rows = (run / "skipped.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == [f"images/{n}.png" for n in (3, 7, 7, 9)]
    assert "is 32 x 23" in rows[1] + rows[2]
    assert raytrain_jobs.eval(run, split="all").samples == 27
    assert not raytrain_jobs.check(*job, "data.skip_faulty=true").faults
    write(root / "masks/11.png", "")
    with pytest.raises(InputError, match=r"4 of 30 samples are faulty, and data\.skip_faulty leaves out a tenth"):
        raytrain_jobs.train(*job, "data.skip_faulty=true", fresh=True)


def test_a_run_of_an_earlier_release_goes_on_with_its_own_reading(tiny_job, tmp_path):
    root = lay_out(
        tmp_path / "data", "images/{site}.rf.{n}.png", "masks/{site}.rf.{n}.png", lambda n: binary(n) | (n == 5), 24
    )
    job = tiny_job("segmentation"), f"data.root={root}", "data.val_fraction=0.5"
    run = raytrain_jobs.train(*job, "data.reading=1", "train.steps=1", "data.classes=auto", "data.ignore=255").run
    write(run / "job.yaml", re.sub(r"\n *reading: 1", "", (run / "job.yaml").read_text()))
    before = shutil.copy(run / "samples.json", tmp_path)
    assert raytrain_jobs.train(*job, "train.steps=2", "data.ignore=255").step == 2
    assert (run / "samples.json").read_text() == (tmp_path / before).read_text()
    raytrain_jobs.train(*job, "train.steps=1", fresh=True)
    assert (run / "samples.json").read_text() != (tmp_path / before).read_text()


@pytest.mark.parametrize(
    ("task", "sentence"),
    [("segmentation", r"No pixel is predicted as \w+.*loss\.dice"), ("counting", "is no better than")],
)
def test_a_run_that_has_learned_nothing_says_so(tiny_job, task, sentence, capsys):
    ruinous = ("optimizer={name: sgd, lr: 30}",) if task == "counting" else ("loss.class_weights=[1, 0, 0, 0]",)
    raytrain_jobs.train(tiny_job(task), *ruinous, "train.steps=12")
    assert re.search(sentence, " ".join(capsys.readouterr().err.split()))
