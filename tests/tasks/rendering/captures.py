"""Small posed captures of the demo's balls, as a transforms file or a COLMAP model."""

import json
import math

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import raytrain_jobs
from raytrain_jobs.data.validation import checking, collecting
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.rendering.demo import looking_at_origin
from raytrain_jobs.tasks.rendering.pixels import load_picture
from tests.support import write

WIDTH, HEIGHT = 20, 12
PIXELS = np.random.RandomState(0).randint(1, 255, (HEIGHT, WIDTH, 3), np.uint8)
TO_OPENCV = np.diag([1, -1, -1, 1])


def ring(count=6):
    return [looking_at_origin(2 * math.pi * n / count, 0.2 + 0.2 * (n % 3)) for n in range(count)]


def write_images(root, count, pixels=PIXELS, tag=1):
    (root / "images").mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[274] = tag
    for number in range(count):
        Image.fromarray(pixels).save(root / f"images/v{number:02d}.png", exif=exif)


def write_transforms(root, poses=None, frame=lambda number: {}, tag=1, **top):
    poses = ring() if poses is None else poses
    write_images(root, len(poses), tag=tag)
    frames = [
        {"file_path": f"images/v{number:02d}.png", "transform_matrix": pose.tolist()} | frame(number)
        for number, pose in enumerate(poses)
    ]
    write(root / "transforms.json", json.dumps({"w": WIDTH, "h": HEIGHT, "fl_x": 25, **top, "frames": frames}))
    return root


def write_colmap(folder, poses, camera=f"PINHOLE {WIDTH} {HEIGHT} 25 25 10 6"):
    lines = []
    for number, pose in enumerate(poses):
        inverse = np.linalg.inv(pose @ TO_OPENCV)
        values = [*np.roll(Rotation.from_matrix(inverse[:3, :3]).as_quat(), 1), *inverse[:3, 3]]
        lines.append(f"{number + 1} {' '.join(map(str, values))} 1 v{number:02d}.png\n\n")
    write(folder / "images.txt", "".join(lines))
    write(folder / "cameras.txt", f"1 {camera}\n")


def read(root, **data):
    """The resolved task, and all that reading it said."""
    task = build_task({"task": "rendering", "data": {"root": str(root), **data}})
    with collecting() as found, checking(root):
        task = task.resolved()
    if found.faults:
        raise found.as_error()
    return task, "\n".join([*found.assumptions, *(f"{one.message} {one.file}" for one in found.warnings)])


def first_picture(root, **data):
    task = read(root, **data)[0]
    return load_picture(task.data.records("val")[0], task.job.data)


def init(root, *overrides):
    """Its job file lies beside the data."""
    out = root.with_name(f"{root.name}-job.yaml")
    return raytrain_jobs.init("rendering", root, f"run.storage={root.parent / 'runs'}", *overrides, out=out)
