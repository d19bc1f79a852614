"""Files that would take for ever, or all the memory, get a refusal."""

import numpy as np
import pytest

from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.images import read_image
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.rendering.bodies import load_pickled
from tests.support import REPOSITORY, mutations, resolved, write

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        (LAUGHS, "more than 100,000 values, with its aliases written out"),
        ("a: &a [*a]", "more than 100,000 values"),
        ("a: " + "[" * 5000, "nested more than 32 deep"),
        ("#" * 2**21, "such a file may have 1,048,576"),
    ],
    ids=["aliases", "endless", "deep", "large"],
)
def test_job_files(tmp_path, text, sentence):
    with pytest.raises(InputError, match=sentence):
        read_job(write(tmp_path / "job.yaml", text))


def test_ordinary_aliases_work(tmp_path):
    assert read_job(write(tmp_path / "job.yaml", "a: &a {x: 1}\nb: {<<: *a, y: 2}"))["b"] == {"x": 1, "y": 2}


def test_label_files_and_images(tmp_path):
    with pytest.raises(InputError, match="nested hundreds of levels deep"):
        read_json(write(tmp_path / "deep" / "a.json", "[" * 100_000))
    with (tmp_path / "deep" / "a.json").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    with pytest.raises(InputError, match="such a file may have 2,147,483,648"):
        read_json(tmp_path / "deep" / "a.json")
    for side in (12_500, 100_000):
        with pytest.raises(InputError, match="more than 150,000,000 pixels"):
            read_image(write(tmp_path / "a.pgm", f"P5 {side} {side} 255 "))
    write(
        tmp_path / "xml" / "a.xml", '<!DOCTYPE a [<!ENTITY x "ha"><!ENTITY y "&x;&x;">]><annotations>&y;</annotations>'
    )
    with pytest.raises(InputError, match="declares XML entities"):
        resolved("counting", tmp_path / "xml")


def test_a_damaged_job_file_is_read_or_refused(tmp_path):
    outcomes = set()
    for content in mutations((REPOSITORY / "jobs/rendering/lego-search.yaml").read_bytes(), 150):
        try:
            outcomes.add(build_task(read_job(write(tmp_path / "job.yaml", content))).job.task)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"rendering", "refused"}


@pytest.mark.parametrize("read", [read_image, load_pickled])
def test_an_array_with_a_damaged_header_is_refused_by_name(tmp_path, read):
    np.save(path := tmp_path / "a.npy", np.zeros((3, 4, 4), np.uint8))
    with pytest.raises(InputError, match=r"a\.npy .*damaged"):
        read(write(path, path.read_bytes().replace(b"}", b"{")))
