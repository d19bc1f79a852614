"""A person from one camera, and in poses that were not trained on."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.tasks.rendering.demo import FIELD_OF_VIEW, looking_at_origin
from tests.person import write_person, write_snapshot
from tests.support import mutations, resolved, write

BODY = {"name": "neural_body"}


def frames_of(root, **data):
    layout = resolved("rendering", root, BODY, **data).data.layout
    return {split: sorted({int(view.name[5:9]) for view in views}) for split, views in layout.splits.items()}


def test_later_frames_are_scored_from_the_held_out_cameras_and_can_be_predicted(tiny_job, tmp_path):
    write_person(data := tmp_path / "walk", frames=6)
    run = raytrain_jobs.train(tiny_job("body"), f"data.root={data}", "data.frames=[0,2]", "train.steps=60").run
    scored = raytrain_jobs.eval(run, "data.test_frames=[5,5]", "run.cpus=1", split="test")
    assert sorted(row["sample"] for row in scored.worst) == [f"frame0005_view000{n}" for n in (1, 3, 5)]
    assert scored.metrics["psnr"] > scored.metrics["blank_psnr"] + 5

    def error(image, frame):
        truth, mask = (np.array(Image.open(data / f"{top}camera0/{frame:06d}.png")) for top in ("", "mask_cihp/"))
        return abs(np.array(image, float) - truth * mask[..., None]).mean()

    files = raytrain_jobs.predict(run, data, "run.cpus=1", out=tmp_path / "out").files
    assert [file.name for file in files] == [f"pose000{n}.png" for n in range(6)]
    assert error(Image.open(files[5]), 5) < 0.7 * error(Image.open(files[2]), 5)
    entry = {"camera_angle_x": FIELD_OF_VIEW, "transform_matrix": looking_at_origin(0, 0.3).tolist()}
    entry |= np.load(data / "params/5.npy", allow_pickle=True).item() | {"vertices": np.load(data / "vertices/5.npy")}
    model = raytrain_jobs.load(run, "run.cpus=1")
    np.testing.assert_allclose(model(entry)["image"], np.array(Image.open(files[5])), atol=2)
    with pytest.raises(InputError, match="has 10 vertices; give the 600"):
        model(entry | {"vertices": entry["vertices"][:10]})

    assert frames_of(data, test_frames=[4, 5], val_frame_step=1) == {
        "train": [0, 1, 2, 3],
        "val": [0, 1, 2, 3],
        "test": [4, 5],
    }
    with pytest.raises(InputError, match=r"must follow the frames in use; give \[first, last\], from 3 to 5"):
        frames_of(data, frames=[0, 2], test_frames=[2, 5])


@pytest.mark.parametrize("name", ["body", "monocular"])
def test_frames_that_were_trained_on_are_no_test(trained, name):
    with pytest.raises(InputError, match="but the run was trained up to frame"):
        raytrain_jobs.eval(trained(name), "data.test_frames=[2,2]", split="test")


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_one_camera_holds_out_its_last_frames(tmp_path, protocol):
    root = write_snapshot(tmp_path / "person", 12, protocol)
    assert frames_of(root, val_frame_step=1) == {"train": [*range(10)], "val": [10, 11]}
    chosen = {"frames": [2, 5], "test_frames": [9, 11], "val_frame_step": 2}
    assert frames_of(root, **chosen) == {"train": [2, 3, 4, 5], "val": [6, 8], "test": [9, 11]}
    first, *_, last = (view.pose for view in resolved("rendering", root, BODY).data.records("all"))
    np.testing.assert_allclose(first.to_body(first.vertices)[:150], last.to_body(last.vertices)[:150], atol=1e-4)


def test_the_orbit_of_one_camera_goes_round_the_person(trained, tmp_path):
    (file,) = raytrain_jobs.predict(trained("monocular"), None, "run.cpus=1", out=tmp_path, orbit=True).files
    with Image.open(file) as orbit:
        assert orbit.n_frames == 36  # Pillow would merge equal ones
        for frame in (0, 9, 18):
            orbit.seek(frame)
            assert np.array(orbit.convert("L"))[12:20, 12:20].mean() > 40


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_what_is_wrong_with_a_snapshot_is_named(tiny_data, tmp_path):
    root = shutil.copytree(tiny_data("monocular"), tmp_path / "person")
    assert raytrain_jobs.init("rendering", root, out=tmp_path / "job.yaml").format == "people_snapshot"
    for data, sentence in [
        ({"frames": [0, 5]}, "end data.frames before frame 5"),
        ({"train_cameras": [0]}, "no effect"),
    ]:
        with pytest.raises(InputError, match=sentence):
            frames_of(root, **data)
    good = (root / "camera.pkl").read_bytes()
    for content in (pickle.dumps(Touch(tmp_path / "touched")), pickle.dumps({}), b"", *mutations(good, 30)):
        write(root / "camera.pkl", content)
        try:
            assert frames_of(root)["val"] == [5]
        except InputError as error:
            assert "person" in str(error)
    assert not (tmp_path / "touched").exists()
    shutil.rmtree(root / "vertices")
    with pytest.raises(InputError, match="which needs SMPL"):
        frames_of(root)


def test_one_frame_of_a_person_gets_the_recipe_of_its_model(tmp_path):
    write_person(tmp_path / "walk")
    keys = ("data.frames=[0,0]", "model.name=grid")
    job = read_job(raytrain_jobs.init("rendering", tmp_path / "walk", *keys, out=tmp_path / "a.yaml").job)
    assert (job["train"]["batch_size"], "optimizer" in job) == (4096, False)


def test_test_frames_that_move_one_cameras_val_split_are_warned_of(tiny_job, tmp_path, capsys):
    root = write_snapshot(tmp_path / "person", 12)
    run = raytrain_jobs.train(tiny_job("monocular"), f"data.root={root}", "train.steps=1").run
    raytrain_jobs.eval(run, "data.test_frames=[10,11]", "run.cpus=1", split="test")
    assert "the val split has frames that were trained on" in capsys.readouterr().err
