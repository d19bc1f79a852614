"""Shards read in place, and the check of streamed data."""

import gzip
import io
import json
import os
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from ruamel.yaml import YAML

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.data.images import read_bands
from raytrain_jobs.data.shards.webdataset import TarShard
from raytrain_jobs.tasks.counting.formats.point_files import stored_points
from tests.shards import encoded, number_of, numbered, write_shard, write_tar
from tests.support import (
    COMMAND,
    assert_same_weights,
    clean_environment,
    mutations,
    resolved,
    save_image,
    train_until,
    write,
)

KINDS = pytest.mark.parametrize("kind", ["parquet", "tar"])
STREAMED = {"stream": True, "classes": 3}


def write_set(root, kind, shards=3, rows=20):
    for shard in range(shards):
        write_shard(root / f"part-{shard:02d}.{kind}", numbered(shard * rows, (shard + 1) * rows))
    return root


def numbers(task, split):
    samples = task.data.scoring_samples(split)
    return [number_of(samples.load(index)) for index in range(len(samples.names))]


@pytest.fixture
def job(tiny_job, tmp_path):
    job = tiny_job("segmentation")
    job["data"] = {"root": str(tmp_path / "data"), "augment": {"crop": 32}, **STREAMED}
    job["train"]["steps"] = 2
    return job


@KINDS
def test_a_few_shards_give_their_last_rows_to_validate_and_many_give_whole_shards(tmp_path, kind):
    few = resolved("segmentation", write_set(tmp_path / "few", kind), **STREAMED)
    assert numbers(few, "val") == [18, 19, 38, 39, 58, 59]
    assert numbers(few, "train") == [number for number in range(60) if number % 20 < 18]
    assert numbers(few, "all") == list(range(60))
    assert few.data.scoring_samples("val").names[2] == "part-01/000018"

    many = resolved("segmentation", write_set(tmp_path / "many", kind, 24, 2), **STREAMED)
    val = numbers(many, "val")
    assert 0 < len(val) < 16
    assert {number ^ 1 for number in val} == set(val)
    assert sorted(val + numbers(many, "train")) == list(range(48))


@KINDS
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_jpeg_masks_are_told_by_their_content(job, tmp_path, kind, format):
    mask = encoded(np.arange(3).repeat(8)[None].repeat(24, 0), format)
    write_shard(tmp_path / f"data/part.{kind}", [(encoded(np.full((24, 24, 3), 9 * n)), mask) for n in range(12)])
    report = raytrain_jobs.check(job, "data.classes=auto", "data.stream=false", f"run.storage={tmp_path}")
    assert any("Stored as JPEG" in str(warning) for warning in report.warnings) == (format == "JPEG")


@pytest.mark.parametrize(("shards", "rows"), [(2, 13), (4, 1), (21, 2)])
def test_the_folds_of_shards_part_the_samples(tmp_path, shards, rows):
    write_set(tmp_path, "parquet", shards, rows)
    folds = [resolved("segmentation", tmp_path, **STREAMED, fold=fold, folds=4) for fold in range(4)]
    vals = [numbers(task, "val") for task in folds]
    assert sorted(number for val in vals for number in val) == list(range(shards * rows))
    assert max(map(len, vals)) - min(map(len, vals)) <= 2
    assert sorted(vals[2] + numbers(folds[2], "train")) == list(range(shards * rows))


def test_a_tar_file_as_tools_write_it(tmp_path):
    """By GNU tar from a folder: with long names, folders, macOS's side files, and files that are not labels."""
    folder = tmp_path / "packed" / ("é" * 70)
    for number in range(300):
        save_image(folder / f"{number:03d}.JPG", np.full((8, 8, 3), number // 2, np.uint8), format="JPEG")
        save_image(folder / f"{number:03d}.png", np.full((8, 8), number % 3, np.uint8))
        write(folder / f"{number:03d}.txt", "a caption")
        write(folder / f"._{number:03d}.png", "resource fork")
    (tmp_path / "data").mkdir()
    subprocess.run(["tar", "--sort=name", "-cf", tmp_path / "data/train.tar", "-C", folder.parent, "."], check=True)
    result = raytrain_jobs.init("segmentation", tmp_path / "data", out=tmp_path / "job.yaml")
    assert (result.format, result.faults) == ("webdataset", 0)
    assert "Passed over in the shards: .txt; data.columns takes others." in result.assumptions
    samples = resolved("segmentation", tmp_path / "data", **STREAMED).data.scoring_samples("all")
    found = [samples.load(index) for index in range(300)]
    assert [(int(one["image"].max()), int(one["mask"].max())) for one in found] == [(n // 2, n % 3) for n in range(300)]


@KINDS
def test_data_columns_choose_among_several(tmp_path, kind):
    image, masks = encoded(np.zeros((8, 8, 3))), [encoded(np.arange(64).reshape(8, 8) % n) for n in (2, 4)]
    if kind == "tar":
        names, columns = ("rgb.png", "a.png", "b.png"), ["rgb.png", ".b.png"]
        files = [(f"{n}.{name}", one) for n in range(3) for name, one in zip(names, [image, *masks], strict=True)]
        write_tar(tmp_path / "a.tar", files)
    else:
        columns = ["photo", "B"]
        pq.write_table(
            pa.Table.from_pylist([{"photo": image, "A": masks[0], "B": masks[1]}] * 3), tmp_path / "a.parquet"
        )
    with pytest.raises(InputError, match=r"data\.columns"):
        resolved("segmentation", tmp_path, format={"tar": "webdataset"}.get(kind, kind))
    assert len(resolved("segmentation", tmp_path, columns=columns).job.data.classes) == 4


def test_a_tar_file_that_is_cut_compressed_or_unsorted_is_refused_by_name(tmp_path):
    whole = write_shard(tmp_path / "whole" / "a.tar", numbered(0, 6)).read_bytes()
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        between = archive.getmembers()[8].offset
    for name, content, message in [
        ("between", whole[:between], f"a.tar .*cut short at byte {between:,}"),
        ("header", whole[:between] + b"x" + whole[between + 1 :], "a.tar .*damaged"),
        ("inside", whole[: between + 520], "a.tar .*unexpected end"),
        ("gzip", gzip.compress(whole), "a.tar .*decompress it"),
    ]:
        with pytest.raises(InputError, match=message):
            resolved("segmentation", write(tmp_path / name / "a.tar", content).parent, format="webdataset")
    files = [
        (f"{n}.{kind}", content)
        for kind, content in zip(("png", "mask.png"), numbered(0, 1)[0], strict=True)
        for n in "ab"
    ]
    with pytest.raises(InputError, match=r"a sample of a\.png, .*--sort=name"):
        resolved("segmentation", write_tar(tmp_path / "unsorted/a.tar", files).parent, format="webdataset")


@KINDS
def test_a_damaged_shard_gives_data_or_an_input_error(tmp_path, kind):
    refused = 0
    for number, content in enumerate(mutations(write_shard(tmp_path / f"a.{kind}", numbered(0, 9)).read_bytes(), 40)):
        try:
            found = numbers(resolved("segmentation", write(tmp_path / f"{number}/a.{kind}", content).parent), "all")
            assert set(found) == set(range(9))
        except InputError:
            refused += 1
    assert refused > 10


@KINDS
def test_streaming_reads_a_few_blocks_says_so_and_needs_the_classes(s3_bucket, tmp_path, job, kind, capsys):
    root = write_set(tmp_path / "data", kind, shards=30, rows=40)
    job["data"]["root"] = s3_bucket.upload(root)
    with pytest.raises(InputError, match=r"may miss a class; list them in data\.classes"):
        raytrain_jobs.train(job, "data.classes=auto")
    written = raytrain_jobs.init(
        "segmentation",
        job["data"]["root"],
        "data.stream=true",
        f"run.storage={job['run']['storage']}",
        out=tmp_path / "a",
    )
    values = YAML().load(written.job)
    assert (len(values["data"]["classes"]), values["data"]["mask_values"], values["train"]["shuffle_blocks"]) == (
        3,
        "index",
        16,
    )

    with pytest.MonkeyPatch.context() as other_node:
        other_node.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "another node"))
        del s3_bucket.server.requests[:]
        run = raytrain_jobs.train(job, "train.shuffle_blocks=1", "train.steps=1").run
    assert "are checked now (data.stream)" in capsys.readouterr().err
    fetched = {path for method, path, _ in s3_bucket.server.requests if method == "GET" and path.endswith(kind)}
    stored = json.loads((run / "samples.json").read_text())
    assert len(stored["train"]) + len(stored["val"]) == 30
    assert stored["val"][0].endswith("/000000 to 000039")
    assert len(stored["val"]) < len(fetched) <= 15


def test_changed_labels_of_streamed_data_are_noticed_from_the_listing(tmp_path, job, capsys):
    for name, write_data, changed, sample in [
        ("shards", lambda root: write_set(root, "tar"), "part-01.tar", "part-01"),
        ("files", write_files, "masks/train/299.png", "299"),
    ]:
        write_data(root := tmp_path / name)
        raytrain_jobs.train(job, f"name={name}", f"data.root={root}")
        os.utime(root / changed, (1, 1))
        capsys.readouterr()
        raytrain_jobs.train(job, f"name={name}", f"data.root={root}")
        assert f"the train labels of {sample} have changed" in " ".join(capsys.readouterr().err.split())


def write_files(root, count=300):
    for number, (image, mask) in enumerate(numbered(0, count + 2)):
        split = "train" if number < count else "val"
        write(root / f"images/{split}/{number:03d}.png", image)
        write(root / f"masks/{split}/{number:03d}.png", mask)
    return root


def test_a_fault_outside_the_sample_is_found_by_check_and_stops_training_when_it_is_reached(tmp_path, job):
    save_image(write_files(tmp_path / "data") / "masks/train/100.png", np.full((8, 8), 9, np.uint8))
    assert resolved("segmentation", tmp_path / "data", **STREAMED).job.data.ignore == 255
    assert [os.path.basename(fault.file) for fault in raytrain_jobs.check(job).faults] == ["100.png"]  # noqa: PTH119
    with pytest.raises(InputError, match=r"100\.png has the value 9"):
        raytrain_jobs.train(job, "train.steps=5", "train.batch_size=60", "train.micro_batch_size=60")


@KINDS
def test_faulty_rows_are_left_out_by_name(tmp_path, kind):
    samples = numbered(0, 40)
    samples[5], samples[21] = (b"no image", samples[5][1]), (samples[21][0], b"")
    write_shard(tmp_path / f"a.{kind}", samples)
    task = resolved("segmentation", tmp_path, **STREAMED, skip_faulty=True)
    assert task.job.data.skip_faulty == ["a/000005", "a/000021"]
    assert numbers(task.rebuilt(task.job), "all") == [number for number in range(40) if number not in (5, 21)]


def test_a_row_that_an_earlier_release_skipped_is_still_left_out(tmp_path):
    write_shard(tmp_path / "a.parquet", numbered(0, 12))
    task = resolved("segmentation", tmp_path, skip_faulty=["/cache/parquet/4f/0123/a.parquet/row-3-image"])
    assert numbers(task, "all") == [number for number in range(12) if number != 3]


def test_balanced_weights_of_streamed_data_come_from_all_of_it(tmp_path):
    samples = [(image, encoded(np.zeros((8, 8)))) for image, _ in numbered(0, 400)]
    samples[250] = numbered(250, 251)[0]
    write_shard(tmp_path / "a.parquet", samples)
    classes = resolved("segmentation", tmp_path, **STREAMED).data.training_samples().classes()
    assert [number for number, of in enumerate(classes) if of != [0]] == [250]


@KINDS
def test_shards_in_a_bucket_train_to_the_bits_of_local_ones_across_a_stop(s3_bucket, tmp_path, job, kind):
    remote = f"data.root={s3_bucket.upload(write_set(tmp_path / 'data', kind))}"
    job["train"] |= {"steps": 9, "shuffle_blocks": 2}
    local = raytrain_jobs.train(job, "name=local").run
    train_until(4, job, remote, "run.loader_processes=1")
    assert_same_weights(raytrain_jobs.train(job, remote, "run.disk_cache_mb=0").run, local)


def test_shards_on_google_cloud_storage(gcs_bucket, tmp_path, job):
    """In another process, since Arrow opens a range with Python's lock held, which this process's server needs."""
    job["data"]["root"] = gcs_bucket.upload(write_set(tmp_path / "data", "tar", shards=2))
    YAML().dump(job, tmp_path / "job.yaml")
    subprocess.run([*COMMAND, "train", tmp_path / "job.yaml"], env=clean_environment(), check=True)
    local = raytrain_jobs.train(job, "name=local", f"data.root={tmp_path / 'data'}").run
    assert_same_weights(local.with_name("segmentation"), local)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tar", "files"])
def test_ray_data_does_the_full_scan_and_the_driver_reads_only_what_is_faulty(
    ray_cluster, tmp_path, job, kind, monkeypatch
):
    from raytrain_jobs.tasks.segmentation import masks

    if kind == "tar":
        write_shard(write_set(tmp_path / "data", kind) / "part-03.tar", [(numbered(0, 1)[0][0], b"broken")])
    else:
        write(write_files(tmp_path / "data", 1100) / "masks/train/1050.png", "broken")
    counted, count_values = [], masks.count_values
    monkeypatch.setattr(masks, "count_values", lambda mask: counted.append(1) or count_values(mask))
    with monkeypatch.context() as on_driver:
        on_driver.setattr(TarShard, "index", None)
        result = raytrain_jobs.check(job, "run.address=auto")
    assert (len(result.faults), counted) == (1, [])
    monkeypatch.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "another node"))
    assert (raytrain_jobs.check(job), counted) == (result, [])
    alone = raytrain_jobs.check(job, f"run.storage={tmp_path / 'other'}")
    assert (alone.faults, alone.statistics, bool(counted)) == (result.faults, result.statistics, True)


def test_a_tiff_in_a_parquet_cell_keeps_its_bands_and_bits(tmp_path):
    bands = np.random.RandomState(0).randint(4000, size=(8, 8, 4)).astype(np.uint16)
    tifffile.imwrite(content := io.BytesIO(), bands, photometric="minisblack", planarconfig="contig")
    write_shard(tmp_path / "train-0.parquet", [(content.getvalue(), mask) for _, mask in numbered(0, 4)])
    record = resolved("segmentation", tmp_path).data.records("train")[0]
    assert np.array_equal(read_bands(record.image), bands.transpose(2, 0, 1))


def test_another_column_is_scanned_anew_and_a_guessed_one_is_named(tmp_path, caplog):
    images, indices = [image for image, _ in numbered(0, 4)], np.arange(64).reshape(8, 8)
    coarse, fine = ([encoded(indices % classes, "BMP")] * 4 for classes in (2, 3))  # of one size in bytes
    pq.write_table(pa.table({"image": images, "coarse": coarse, "fine": fine}), tmp_path / "train-0.parquet")
    found = [resolved("segmentation", tmp_path, columns=["image", one]).job.data for one in ("coarse", "fine")]
    assert [len(one.classes) for one in found] == [2, 3]
    pq.write_table(pa.table({"image": images, "depth": fine}), tmp_path / "train-0.parquet")
    with caplog.at_level("INFO"):
        resolved("segmentation", tmp_path)
    assert "The column depth is taken for the mask" in caplog.text


def test_a_thumbnail_folder_in_a_tar_is_named_and_can_be_read(tmp_path, caplog):
    samples = zip(["0", "1", "thumbs/2", "thumbs/3"], numbered(0, 4), strict=True)
    write_tar(
        tmp_path / "a.tar",
        [one for key, (image, mask) in samples for one in ((f"{key}.png", image), (f"{key}.mask.png", mask))],
    )
    with caplog.at_level("INFO"):
        assert sorted(numbers(resolved("segmentation", tmp_path), "all")) == [0, 1]
    assert "set data.also_read=['thumbs']" in caplog.text
    assert sorted(numbers(resolved("segmentation", tmp_path, also_read=["thumbs"]), "all")) == [0, 1, 2, 3]


def test_a_tar_gz_is_found_and_its_refusal_says_to_decompress(tmp_path):
    write(tmp_path / "data/a.tar.gz", gzip.compress(write_shard(tmp_path / "a.tar", numbered(0, 4)).read_bytes()))
    with pytest.raises(InputError, match=r"a\.tar\.gz as a plain tar file.*decompress it"):
        resolved("segmentation", tmp_path / "data", format="webdataset")


@pytest.mark.parametrize("rows", [[[1, 2], [3, None]], [[1, 2, 0.9]], [{"x": 1}]])
def test_malformed_points_do_not_become_an_empty_image(tmp_path, rows):
    with pytest.raises(InputError, match="the rows of 'points' are not two numbers each"):
        stored_points(write(tmp_path / "a.json", {"points": rows, "tags": []}))
    assert stored_points(write(tmp_path / "a.json", {"points": [], "boxes": rows})) == []


def test_eval_and_a_trial_use_the_stored_index_and_a_url_for_submit_is_not_joined(job, tmp_path, monkeypatch):
    write_set(tmp_path / "data", "tar")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    assert raytrain_jobs.check(job).faults == []
    run = raytrain_jobs.train(job).run
    monkeypatch.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "another-node"))
    monkeypatch.setattr(TarShard, "index", None)
    assert raytrain_jobs.eval(run).samples == 6
    search = write(run.parent / "search/search.json", {}).parent
    assert raytrain_jobs.train(job, f"run.storage={search / 'trials'}").step == 2
