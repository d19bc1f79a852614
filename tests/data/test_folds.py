from pathlib import Path
from types import SimpleNamespace

import pytest

from raytrain_jobs import InputError
from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.splits import Layout, settle_splits
from raytrain_jobs.tasks import build_task


def images(names):
    return [SimpleNamespace(name=name, image=Path(f"{name}.png")) for name in names]


def validated(splits, folds, **data):
    """The names in each fold, all others being trained on."""
    found = []
    for fold in range(folds):
        config = ImageDataSection(root=".", fold=fold, folds=folds, keep_together=[], **data)
        settled = settle_splits(Layout(splits), config)[0]
        found.append([record.name for record in settled["val"]])
        assert settled["train"] == [record for record in splits["train"] if record.name not in found[-1]]
        assert settled.get("test") == splits.get("test")
    return found


def test_each_training_image_is_validated_once_in_folds_of_even_size():
    names = [f"{number:02d}" for number in range(23)]
    folds = validated({"train": images(names), "val": images(["own"]), "test": images(["held"])}, 5)
    assert sorted(name for fold in folds for name in fold) == names
    assert sorted(map(len, folds)) == [4, 4, 5, 5, 5]
    assert folds == [fold[::-1] for fold in validated({"train": images(names[::-1])}, 5)]


def test_a_video_stays_in_one_fold_and_a_single_stack_is_cut_into_runs():
    lengths = {"a": 6, "b": 3, "c": 2, "d": 1}
    frames = {"train": images(f"{video}_{frame}" for video, length in lengths.items() for frame in range(length))}
    assert ["".join(name[0] for name in fold) for fold in validated(frames, 2, group_by="prefix")] == [
        "aaaaaa",
        "bbbccd",
    ]
    with pytest.raises(InputError, match=r"data.folds is 5, but the training images form 4 groups; lower it"):
        validated(frames, 5, group_by="prefix")
    stack = [SimpleNamespace(name=str(page), image=Path("stack.tif"), page=page) for page in range(6)]
    assert sorted(validated({"train": stack}, 3)) == [["0", "1"], ["2", "3"], ["4", "5"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"fold": 5}, "data.fold is 5, and data.folds is 5; use 0 to 4"),
        ({"folds": 3}, "data.folds is 3, but has no effect without data.fold"),
        ({"fold": 0, "val_fraction": 0.2}, "data.val_fraction is 0.2, but has no effect with data.fold"),
    ],
)
def test_fold_settings_without_effect_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        build_task({"task": "counting", "data": {"root": ".", **data}})
