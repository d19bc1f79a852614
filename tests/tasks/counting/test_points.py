"""Points from density, their scores, and the files that hold them."""

import csv
import math
import shutil
import time

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.tasks.counting.localisation import count_matches, find_points
from raytrain_jobs.tasks.counting.points import block_counts
from tests.support import REPOSITORY, write


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def places(rows, image):
    return np.array([[float(row["x"]), float(row["y"])] for row in rows if row["image"] == image]).reshape(-1, 2)


def most_pairs(found, labelled, radius):
    is_near = cdist(found, labelled) <= radius
    return int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())


def test_a_blurred_head_is_found_well_within_its_block():
    heads = np.array([[20.0, 30.0], [75.5, 18.0], [101.0, 57.0]])
    y, x = np.mgrid[:80, :128] + 0.5
    blurs = [np.exp(-((x - at[0]) ** 2 + (y - at[1]) ** 2) / (2 * 4**2)) for at in heads]
    density = sum(blur / blur.sum() for blur in blurs).reshape(10, 8, 16, 8).sum(axis=(1, 3))
    found = find_points(torch.from_numpy(density), 8, (80, 128))
    assert len(found) == 3
    assert cdist(heads, found).min(axis=1).max() < 1.5  # the nearest block centres are 2 to 3.2 away


def test_a_dense_crowd_gets_a_point_of_its_own_for_each_head_quickly():
    size = (1000, 1500)
    heads = torch.rand(20_000, 2, generator=torch.Generator().manual_seed(0)) ** 1.7 * torch.tensor(size[::-1])
    exact = block_counts(heads, size, 8)
    density = 0.7 * exact[0] + 0.3 * torch.avg_pool1d(exact, 3, 1, 1, count_include_pad=False)[0]
    began = time.process_time()
    found = find_points(density, 8, size)
    matches = count_matches(found, heads, 8)
    assert time.process_time() - began < 5
    assert len(found) == round(density.double().sum().item())
    assert len(found.unique(dim=0)) > 0.999 * len(found)
    assert matches > 0.97 * len(heads)
    assert ((found >= 0) & (found < torch.tensor(size[::-1]))).all()


@pytest.mark.parametrize(("value", "count"), [(0, 0), (0.04, 0), (0.25, 3), (math.nan, 0), (math.inf, 0), (1e20, 768)])
def test_flat_and_broken_maps(value, count):
    assert find_points(torch.full((3, 4), float(value)), 8, (20, 30)).shape == (count, 2)


def test_the_matching_has_the_most_pairs_and_not_the_nearest():
    found, labelled = torch.tensor([[0.0, 0], [8, 0]]), torch.tensor([[8.0, 0], [16, 0]])
    assert [count_matches(found, labelled, radius) for radius in (8, 7.9)] == [2, 1]
    assert count_matches(found[:0], labelled, 8) == count_matches(found, labelled[:0], 8) == 0
    found, labelled = (100 * torch.rand(300, 2, generator=torch.Generator().manual_seed(0))).split([140, 160])
    assert count_matches(found, labelled, 8) == most_pairs(found, labelled, 8)


def test_predict_load_and_eval_agree_on_the_points(trained, tiny_data, tmp_path):
    run, data = shutil.copytree(trained("counting"), tmp_path / "run"), tiny_data("counting")
    names = [f"val-{number:03d}.png" for number in range(5)]
    images = shutil.copytree(data / "images", tmp_path / "images", ignore=shutil.ignore_patterns("train-*"))
    counts, table = raytrain_jobs.predict(run, images, out=tmp_path / "out", points=True).files
    assert table.read_text().splitlines()[0] == "image,x,y"
    found = [places(read_rows(table), name) for name in names]
    assert [len(points) for points in found] == [round(float(row["count"])) for row in read_rows(counts)]
    np.testing.assert_allclose(raytrain_jobs.load(run)(images / names[0])["points"], found[0], atol=0.006)

    labelled = [places([row for row in read_rows(data / "points.csv") if row["x"]], name) for name in names]
    for radius, overrides in {8: [], 3: ["data.match_radius=3"]}.items():
        pairs = sum(most_pairs(*both, radius) for both in zip(found, labelled, strict=True))
        precision, recall = pairs / sum(map(len, found)), pairs / sum(map(len, labelled))
        expected = {"precision": precision, "recall": recall, "f1": 2 / (1 / precision + 1 / recall)}
        metrics = raytrain_jobs.eval(run, *overrides).metrics
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)

    raytrain_jobs.predict(run, images / names[0], out=tmp_path / "plain")
    x, y = max(found[0].astype(int).tolist(), key=lambda point: point[1])  # clear of the caption
    marked, plain = (Image.open(tmp_path / out / "overlays" / names[0]).getpixel((x, y)) for out in ("out", "plain"))
    assert marked == (0, 255, 255) != plain
    assert not (tmp_path / "plain/points.csv").exists()


def test_the_points_in_a_folder_stay_those_of_its_counts(trained, tiny_data, tmp_path, capsys):
    def predict(image, **options):
        shutil.copy(tiny_data("counting") / "images/val-000.png", tmp_path / image)
        raytrain_jobs.predict(trained("counting"), tmp_path / image, out=tmp_path / "out", **options)
        return [row["image"] for row in read_rows(tmp_path / "out/points.csv")]

    count = len(predict("=a.png", points=True))
    assert count > 0
    assert predict("b.png", points=True) == predict("=a.png", points=True) == ["'=a.png"] * count + ["b.png"] * count
    assert predict("=a.png") == ["b.png"] * count
    assert "--points writes new ones" in capsys.readouterr().err

    write(tmp_path / "out/points.csv", "image,x,y\nb.png,1,2\n")
    assert predict("b.png") == ["b.png"]
    with pytest.raises(InputError, match=r"points\.csv exists and is not an earlier prediction"):
        predict("b.png", points=True)


def test_weights_of_the_first_release_give_points(tmp_path):
    kept = shutil.copytree(REPOSITORY / "tests/fixtures/format-1/counting", tmp_path / "kept")
    result = raytrain_jobs.load(kept / "run")(next((kept / "data/images").iterdir()))
    assert len(result["points"]) == round(result["count"]) > 0
    assert raytrain_jobs.eval(kept / "run", f"data.root={kept / 'data'}", "data.match_radius=1000").metrics["f1"] > 0.1
