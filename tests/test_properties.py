"""What holds for any job file, plan, tiling and damaged file. `make fuzz` runs it for longer, with new seeds."""

import shutil
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from raytrain_jobs import InputError
from raytrain_jobs.config.image_job import BackboneSection
from raytrain_jobs.config.loading import check_job, dotted_keys, read_job, set_value
from raytrain_jobs.config.text_files import dump_yaml, parse_yaml
from raytrain_jobs.data.rasters import windows
from raytrain_jobs.engine.sampling import Plan, share
from raytrain_jobs.engine.task import Samples
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks import find_task
from tests.data.test_every_format import MASKS, POINTS, random_set
from tests.support import TASKS, resolved, write, write_tiny_data
from tests.toy import ToyJob

TEXTS = st.text(max_size=8) | st.sampled_from(["auto", "none", "1e-3", "007", "5m", "no", "~", "a: b", "*", "s3://"])
SCALARS = st.none() | st.booleans() | st.integers(-3, 300) | st.integers() | st.floats(allow_nan=False) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda of: st.lists(of, max_size=3) | st.dictionaries(TEXTS, of, max_size=2), max_leaves=5
)


@given(VALUES)
@example(["?a", {":a": 1}])
@example(["a\x85b", "a,\xa0b", {"\xa0": 1}])
def test_a_job_file_gives_back_what_was_written(value):
    assert parse_yaml(dump_yaml({"key": value}), "job.yaml") == {"key": value}


@pytest.mark.parametrize("task", TASKS)
@given(st.data())
def test_any_value_of_any_key_gives_a_job_that_can_be_stored_or_an_input_error(task, data):
    values = {"task": task, "name": "a", "data": {"root": "/data"}}
    job_type = find_task(values).job_type
    keys = st.sampled_from([key for key in dotted_keys(job_type) if key != "task"])
    try:
        for key, value in data.draw(st.lists(st.tuples(keys, SCALARS | VALUES), min_size=1, max_size=2)):
            set_value(values, key, value)
        job = check_job(job_type, read_job(values))
    except InputError:
        return
    assert check_job(job_type, parse_yaml(dump_yaml(job.model_dump()), "job.yaml")) == job


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 4), st.integers(1, 5), st.integers(0, 3), st.data())
def test_an_epoch_repeats_no_sample_on_any_number_of_workers(blocks, size, micro_batches, window, data):
    train = {
        "batch_size": size * micro_batches,
        "micro_batch_size": size,
        "epochs": 2,
        "shuffle_blocks": window or None,
    }
    job, count = check_job(ToyJob, {"task": "toy", "data": {"root": "."}, "train": train}), sum(blocks)

    def samples(step, workers):
        plan = Plan(job, count, size, Samples(range(count), None, blocks=blocks))
        numbers = (number for rank in range(workers) for number in share(micro_batches, rank, workers))
        return [index for number in numbers for index in plan.indices(step, number)]

    steps = max(1, count // (size * micro_batches))
    epoch = [index for step in range(steps) for index in samples(step, 1)]
    assert set(epoch) <= set(range(count))
    assert len(set(epoch)) == min(count, steps * size * micro_batches)
    step = data.draw(st.integers(0, 2 * steps))
    assert samples(step, data.draw(st.integers(1, micro_batches))) == samples(step, 1)


@given(
    st.integers(1, 200), st.integers(1, 200), st.sampled_from([32, 64, 96]), st.floats(0, 0.7), st.sampled_from([1, 8])
)
def test_sliding_windows_of_a_model_without_context_equal_the_whole(height, width, window, overlap, reduction):
    image = torch.arange(2.0 * height * width).reshape(1, 2, height, width)
    model = partial(torch.nn.functional.max_pool2d, kernel_size=reduction, ceil_mode=True)
    config = BackboneSection.model_construct(window=window, window_overlap=overlap)
    torch.testing.assert_close(infer(model, image, config, reduction), model(image))


@given(st.integers(1, 300), st.integers(1, 300), st.integers(16, 200))
def test_a_raster_s_windows_cover_each_pixel_once(height, width, tile):
    visits = np.zeros((height, width), int)
    for top, left, bottom, right in windows(height, width, tile):
        assert 0 < bottom - top <= tile
        assert 0 < right - left <= tile
        visits[top:bottom, left:right] += 1
    assert (visits == 1).all()


WRITERS = {
    **{("segmentation", case): partial(one, labels=random_set(0)) for case, one in MASKS.items()},
    **{("counting", case): partial(one, labels=random_set(0)) for case, one in POINTS.items()},
    **{("rendering", name): partial(write_tiny_data, name) for name in ("rendering", "body", "monocular")},
}
PIECES = [b"", b"0", b"-", b",", b'"', b"[", b"{", b"<", b"\n", b"\0", b"\xff" * 4, b"nan", b"null", b"1e99", b"9" * 12]
NOISE = st.sampled_from(PIECES) | st.binary(max_size=4)


@pytest.fixture(scope="module")
def data_sets(tmp_path_factory):
    return tmp_path_factory.mktemp("whole")


@pytest.mark.parametrize("task", TASKS)
@given(st.data())
def test_a_damaged_data_set_gives_sound_samples_or_an_input_error(data_sets, task, data):
    case = data.draw(st.sampled_from([case for of, case in WRITERS if of == task]))
    if not (whole := data_sets / f"{task} {case}").exists():
        WRITERS[task, case](whole)
    files = sorted(str(path.relative_to(whole)) for path in whole.rglob("*.*") if path.is_file())
    labels = [name for name in files if not name.endswith((".png", ".jpg"))]
    content = (whole / (name := data.draw(st.sampled_from(labels or files)))).read_bytes()
    for _ in range(data.draw(st.integers(1, 2))):
        place, removed = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 4, 12, 10**9]))
        content = content[:place] + data.draw(NOISE) + content[place + removed :]
    shutil.rmtree(root := data_sets / "damaged", ignore_errors=True)
    write(shutil.copytree(whole, root) / name, content)
    with suppress(InputError):
        found = resolved(task, root, {"name": "neural_body"} if case in ("body", "monocular") else None)
        samples = found.data.scoring_samples("val" if task == "rendering" else "all")
        for sample in map(samples.load, range(min(len(samples.names), 2 if task == "rendering" else 99))):
            assert all(value.isfinite().all() for value in sample.values() if torch.is_tensor(value))
            if task == "segmentation":
                assert sample["mask"].shape == sample["image"].shape[1:]
                assert set(sample["mask"].unique().tolist()) <= {*range(len(found.job.data.classes)), -1}
