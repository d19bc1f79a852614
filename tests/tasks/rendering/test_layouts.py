import shutil
import struct

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.tasks.rendering.cameras import ndc_to_world, rays_to_ndc
from raytrain_jobs.tasks.rendering.demo import BALLS, FIELD_OF_VIEW, photograph
from raytrain_jobs.tasks.rendering.formats.colmap import read_model
from tests.support import mutations, resolved, save_image, write


def cameras(task):
    return [view.camera for view in sorted(task.data.records("all"), key=lambda view: view.name)]


def test_real_colmap_points_project_onto_their_observations_in_both_forms(shared):
    root = shared / "data/fern"
    lines = [line.split() for line in (root / "sparse_text/0/images.txt").read_text().splitlines() if line[:1] != "#"]
    rows = [line.split() for line in (root / "sparse_text/0/points3D.txt").read_text().splitlines() if line[:1] != "#"]
    points = {row[0]: [float(value) for value in row[1:4]] for row in rows}
    by_name = {view.image.name: view.camera for view in resolved("rendering", root).data.records("all")}
    for header, seen in zip(lines[::2], lines[1::2], strict=True):
        pairs = [
            (points[seen[i + 2]], [float(seen[i]), float(seen[i + 1])])
            for i in range(0, len(seen), 3)
            if seen[i + 2] != "-1"
        ]
        errors = by_name[header[-1]].project(np.array([pair[0] for pair in pairs])) + 0.5 - [pair[1] for pair in pairs]
        assert np.linalg.norm(errors, axis=1).mean() < 1.5
        assert abs(errors.mean(axis=0)).max() < 0.25
    binary, text = read_model(root / "sparse/0", ".bin"), read_model(root / "sparse_text/0", ".txt")
    assert (binary[0], len(binary[1]), binary[2].positions.shape) == (text[0], 20, (901, 3))
    np.testing.assert_allclose(*(np.sort(np.hstack(model[2]), axis=0) for model in (binary, text)))


def test_real_llff_poses_agree_with_colmap_up_to_a_similarity(shared):
    llff, colmap = (cameras(resolved("rendering", shared / "data/fern", format=name)) for name in ("llff", "colmap"))
    for ours, theirs in zip(llff, colmap, strict=True):
        turns = [camera.rotation @ first.rotation.T for camera, first in ((ours, llff[0]), (theirs, colmap[0]))]
        assert np.degrees(Rotation.from_matrix(turns[0] @ turns[1].T).magnitude()) < 2
    moves = [np.array([(camera.origin - of[0].origin) @ of[0].rotation.T for camera in of]) for of in (llff, colmap)]
    np.testing.assert_allclose(*(move / np.linalg.norm(move) for move in moves), atol=0.02)
    assert llff[0].lens.fx == pytest.approx(3260.53 / 8, rel=1e-4)


def test_real_easymocap_calibration_equals_the_same_cameras_in_zju_mocap(shared, tmp_path):
    root, body = shared / "data/cesium_man/walk", {"name": "neural_body"}
    expected = cameras(resolved("rendering", root, body, format="zju_mocap"))
    for ours, theirs in zip(cameras(resolved("rendering", root, body, format="easymocap")), expected, strict=True):
        assert ours.lens == theirs.lens
        np.testing.assert_allclose(
            np.c_[ours.rotation, ours.translation], np.c_[theirs.rotation, theirs.translation], atol=1e-6
        )
    # As EasyMocap itself lays it out, with cameras named 01, 02... and no body.
    for number in range(1, 9):
        shutil.copytree(root / f"Camera_B{number}", tmp_path / f"images/0{number}")
    for name in ("intri.yml", "extri.yml"):
        write(
            tmp_path / name, (root / name).read_text().replace("Camera_B", "0").replace('"', "").replace("\n", "\r\n")
        )
    assert [camera.lens for camera in cameras(resolved("rendering", tmp_path))] == [
        camera.lens for camera in expected[:8]
    ]
    refused = 0
    for content in mutations((tmp_path / "intri.yml").read_bytes(), 15):
        write(tmp_path / "intri.yml", content)
        try:
            resolved("rendering", tmp_path)
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize("seed", range(5))
def test_any_colmap_model_is_read_back_and_a_damaged_one_is_read_or_refused(tmp_path, seed):
    random = np.random.RandomState(seed)
    name, count = [("SIMPLE_PINHOLE", 3), ("PINHOLE", 4), ("SIMPLE_RADIAL", 4), ("RADIAL", 5), ("OPENCV", 8)][seed]
    values, point = random.uniform(1, 9, count).tolist(), random.randn(3).tolist()
    turn, shift, seen = Rotation.random(random_state=random), random.randn(3).tolist(), random.randint(3)
    pose = [*np.roll(turn.as_quat(), 1).tolist(), *shift]
    files = {
        "cameras.bin": struct.pack(f"<QiiQQ{count}d", 1, 7, seed, 30, 20, *values),
        "images.bin": struct.pack("<Qi7di", 1, 3, *pose, 7)
        + "é a.jpg\0".encode()
        + struct.pack(f"<Q{24 * seen}x", seen),
        "points3D.bin": struct.pack(f"<QQ3d3BdQ{8 * seen}x", 1, 5, *point, 1, 2, 3, 0.5, seen),
        "cameras.txt": f"# a comment\r\n7 {name} 30 20 {' '.join(map(str, values))}",
        "images.txt": f"3 {' '.join(map(str, pose))} 7 é a.jpg\n{'1.5 2.5 -1 ' * seen}",
        "points3D.txt": f"5 {' '.join(map(str, point))} 1 2 3 0.5\n\n",
    }
    for file, content in files.items():
        write(tmp_path / file, content)
    for suffix in (".bin", ".txt"):
        lenses, (shot,), points = read_model(tmp_path, suffix)
        centre = values[2:4] if name in ("PINHOLE", "OPENCV") else values[1:3]
        assert (lenses[7].fx, [lenses[7].cx + 0.5, lenses[7].cy + 0.5]) == (values[0], pytest.approx(centre))
        assert (shot.name, shot.translation.tolist(), points.positions.tolist()) == ("é a.jpg", shift, [point])
        np.testing.assert_allclose(shot.rotation, turn.as_matrix(), atol=1e-12)
    refused = 0
    for file in map(tmp_path.joinpath, files):
        for content in [*mutations(file.read_bytes(), 30, seed), file.read_bytes()]:
            file.write_bytes(content)
            try:
                read_model(tmp_path, file.suffix)
            except InputError:
                refused += 1
    assert refused > 30


@pytest.fixture
def forward_facing(tmp_path):
    """The demo's balls before a wall, from cameras side by side that all look along -z."""
    rows, focal = [], 16 / np.tan(FIELD_OF_VIEW / 2)
    for number, (x, y) in enumerate(np.random.RandomState(0).uniform(-0.8, 0.8, (17, 2))):
        pose = np.eye(4)
        pose[:3, 3] = x, y, 4
        save_image(
            tmp_path / f"data/images/{number:02d}.png",
            photograph(pose, 32, [*BALLS, ((0, 0, -53), 50, (0.6, 0.6, 0.9))]),
        )
        rows.append(
            [*np.column_stack([-pose[:3, 1], pose[:3, 0], pose[:3, 2], pose[:3, 3], [32, 32, focal]]).ravel(), 3, 8]
        )
    np.save(tmp_path / "data/poses_bounds.npy", rows)
    return tmp_path / "data"


def test_warped_rays_pass_through_the_points_that_they_did_in_the_world(forward_facing):
    task = resolved("rendering", forward_facing)
    origins, directions = cameras(task)[3].all_rays()
    starts, spans = rays_to_ndc(torch.tensor(task.job.data.warp), origins, directions)
    back = torch.from_numpy(ndc_to_world(np.array(task.job.data.warp), (starts + 0.5 * spans).double().numpy())).float()
    torch.testing.assert_close(
        back, origins + 2 * 0.9 * 3 * directions, atol=1e-3, rtol=0
    )  # half the disparity is twice the depth


@pytest.mark.slow
def test_a_forward_facing_capture_learns_orbits_and_gives_a_mesh_in_the_world(forward_facing, tiny_job, tmp_path):
    result = raytrain_jobs.train(
        tiny_job("rendering"),
        f"data.root={forward_facing}",
        "train.steps=150",
        "model.resolution=24",
        "model.growth=[]",
    )
    assert result.metrics["psnr"] > 22
    assert raytrain_jobs.predict(result.run, out=tmp_path, orbit=True).files == [tmp_path / "orbit.gif"]
    (mesh,) = raytrain_jobs.export(result.run, "model.mesh_voxel=0.02", format="mesh", out=tmp_path / "a.ply").files
    assert np.linalg.norm(trimesh.load(mesh).vertices - (0, 0, 0.6), axis=1).min() < 0.4
