"""A generated figure of balls that turns and moves, in the ZJU-MoCap layout."""

import math
import pickle

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from raytrain_jobs.tasks.rendering.demo import BALLS, FIELD_OF_VIEW, looking_at_origin, photograph

SIDE, FRAMES, CAMERAS = 32, 3, 6
SPHERE = np.random.RandomState(0).normal(size=(150, 3))
SPHERE /= np.linalg.norm(SPHERE, axis=1, keepdims=True)


def balls_at(frame):
    turn, shift = Rotation.from_rotvec([0, 0, 0.3 * frame]), np.array([0.05 * (frame % 10), 0, 0])
    return [(turn.apply(centre) + shift, radius, colour) for centre, radius, colour in BALLS], turn, shift


def write_person(root, frames=FRAMES):
    poses = [looking_at_origin(2 * math.pi * number / CAMERAS, 0.3) for number in range(CAMERAS)]
    inverses = [np.linalg.inv(pose @ np.diag([1, -1, -1, 1])) for pose in poses]
    focal, centre = SIDE / 2 / math.tan(FIELD_OF_VIEW / 2), (SIDE - 1) / 2
    cameras = {
        "K": [np.array([[focal, 0, centre], [0, focal, centre], [0, 0, 1]])] * CAMERAS,
        "R": [inverse[:3, :3] for inverse in inverses],
        "T": [1000 * inverse[:3, 3:] for inverse in inverses],
        "D": [np.zeros((5, 1))] * CAMERAS,
    }
    for folder in ("vertices", "params", *(f"{top}camera{n}" for top in ("", "mask_cihp/") for n in range(CAMERAS))):
        (root / folder).mkdir(parents=True)
    for frame in range(frames):
        balls, turn, shift = balls_at(frame)
        np.save(root / f"vertices/{frame}.npy", np.vstack([c + r * turn.apply(SPHERE) for c, r, _ in balls]))
        np.save(root / f"params/{frame}.npy", {"Rh": turn.as_rotvec()[None], "Th": shift[None]})
        for number, pose in enumerate(poses):
            picture = photograph(pose, SIDE, balls)
            backdrop = Image.new("RGBA", picture.size, (40, 40, 40))
            Image.alpha_composite(backdrop, picture).convert("RGB").save(root / f"camera{number}/{frame:06d}.png")
            picture.getchannel("A").point(lambda a: a > 127).save(root / f"mask_cihp/camera{number}/{frame:06d}.png")
    images = [{"ims": [f"camera{number}/{frame:06d}.png" for number in range(CAMERAS)]} for frame in range(frames)]
    np.save(root / "annots.npy", {"cams": cameras, "ims": images})


def write_snapshot(root, frames=6, protocol=2):
    """The same figure before one camera, in the People-Snapshot layout."""
    pose = looking_at_origin(0, 0.3)
    to_camera = np.linalg.inv(pose @ np.diag([1, -1, -1, 1]))
    for folder in ("vertices", "image", "mask"):
        (root / folder).mkdir(parents=True)
    parameters = {"beta": np.zeros(10), "pose": np.zeros((frames, 72)), "trans": np.zeros((frames, 3))}
    for frame in range(frames):
        balls, turn, shift = balls_at(frame)
        vertices = np.vstack([c + r * turn.apply(SPHERE) for c, r, _ in balls])
        np.save(root / f"vertices/{frame}.npy", vertices @ to_camera[:3, :3].T + to_camera[:3, 3])
        parameters["pose"][frame, :3] = (Rotation.from_matrix(to_camera[:3, :3]) * turn).as_rotvec()
        parameters["trans"][frame] = to_camera[:3] @ [*shift, 1]
        picture = photograph(pose, SIDE, balls)
        picture.convert("RGB").save(root / f"image/{frame}.jpg", quality=98)
        picture.getchannel("A").point(lambda a: 255 * (a > 127)).save(root / f"mask/{frame}.png")
    np.save(root / "params.npy", parameters)
    focal, centre = SIDE / 2 / math.tan(FIELD_OF_VIEW / 2), (SIDE - 1) / 2
    camera = {"camera_f": np.full(2, focal), "camera_c": np.full(2, centre), "camera_k": np.zeros(5), "width": SIDE}
    (root / "camera.pkl").write_bytes(pickle.dumps(camera, protocol))
    return root
