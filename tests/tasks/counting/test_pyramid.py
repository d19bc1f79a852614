"""The feature pyramid, whole counts, and what `init` writes for other models."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.tasks import build_task
from tests.tasks.counting.test_categories import labelled_counts, task_of


def model_of(**model):
    model = {"pretrained": False, "pyramid": 8, "bins": "none"} | model
    return build_task({"task": "counting", "data": {"root": "."}, "model": model}).training.build_model(False).eval()


@pytest.mark.parametrize(("backbone", "downscale"), [("test_resnet", 1), ("test_resnet", 2), ("test_convnext", 4)])
def test_a_pyramid_gives_a_count_for_each_block_at_any_size(backbone, downscale):
    model = model_of(backbone=backbone, downscale=downscale, reduction=8)
    assert model(torch.zeros(1, 3, 75, 130)).shape[-2:] == (10, 17)


@pytest.mark.parametrize(
    ("model", "sentence"),
    [
        ({"backbone": "test_vit"}, "plain ViT, which has one resolution"),
        ({"backbone": "test_resnet", "stages": 3}, "only one resolution of 8 pixels or coarser"),
        ({"backbone": "test_resnet", "stages": 9}, "model.stages is 9, but test_resnet has fewer"),
    ],
)
def test_a_pyramid_without_two_resolutions_is_refused(model, sentence):
    with pytest.raises(InputError, match=sentence):
        model_of(**model)


def test_whole_counts_round_the_prediction_and_its_baseline(trained, tiny_data, tmp_path):
    run, data = shutil.copytree(trained("pyramid"), tmp_path / "run"), tiny_data("pyramid")
    results = list(map(raytrain_jobs.load(run), [data / f"images/{number}.png" for number in range(24, 30)]))
    sums = np.array([result["density"].sum(axis=(1, 2)) for result in results])
    assert [result["counts"].tolist() for result in results] == sums.round().tolist()
    truth, means = labelled_counts(data, range(24, 30)), labelled_counts(data, range(24)).mean(axis=0)
    for overrides, shown in (((), np.round), (("model.whole_counts=false",), np.asarray)):
        metrics = raytrain_jobs.eval(run, *overrides).metrics
        expected = [abs(shown(guess) - truth).mean() for guess in (sums, means)]
        assert [metrics["mae"], metrics["baseline_mae"]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_onnx_has_the_pyramid_and_its_whole_counts(trained, tiny_data, tmp_path):
    run = trained("pyramid")
    session = onnxruntime.InferenceSession(raytrain_jobs.export(run, format="onnx", out=tmp_path).files[0])
    whole, keys = np.array(Image.open(tiny_data("pyramid") / "images/24.png")), ["count", "counts", "density"]
    for image in (whole, whole[:37, :75].copy()):
        expected = raytrain_jobs.load(run)(image)
        for key, found in zip(keys, session.run(keys, {"image": image[None]}), strict=True):
            np.testing.assert_allclose(found[0], expected[key], atol=2e-3)


@pytest.mark.parametrize("override", ["model.head=zip", "loss.count_term=mae", "model.backbone=test_vit"])
def test_init_writes_only_keys_that_go_with_the_users(tiny_data, tmp_path, override):
    given = (override, "model.pretrained=false")
    job = raytrain_jobs.init("counting", tiny_data("pyramid"), *given, out=tmp_path / "job.yaml").job
    is_vit = override.endswith("vit")
    assert ("ot_weight" in read_job(job).get("loss", {})) == is_vit
    assert task_of(job).job.model.final_norm == (True if is_vit else "auto")
