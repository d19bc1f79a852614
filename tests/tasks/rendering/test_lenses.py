"""Each lens model against OpenCV, or against its published formula from a ray to a pixel."""

import math
import struct

import cv2
import numpy as np
import pytest
import torch

from raytrain_jobs import InputError
from raytrain_jobs.tasks.rendering.device_rays import DeviceRays
from raytrain_jobs.tasks.rendering.formats.colmap import read_model
from raytrain_jobs.tasks.rendering.pixels import load_picture
from tests.support import write
from tests.tasks.rendering.captures import HEIGHT, WIDTH, read, ring, write_colmap, write_images, write_transforms

CENTRES = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), axis=2).reshape(-1, 2) + 0.5
CENTRE = np.array([10.2, 5.9])


def opencv(*coefficients):
    padded = np.array([*coefficients, *[0.0] * (8 - len(coefficients))])
    return lambda *ray: cv2.projectPoints(np.array([ray]), np.zeros(3), np.zeros(3), np.eye(3), padded)[0].ravel()


def equidistant(x, y, z):
    return np.array([x, y]) * math.atan2(math.hypot(x, y), z) / math.hypot(x, y)


def brown(start, radial=(), p1=0, p2=0, sx=0, sy=0):
    def project(*ray):
        u, v = start(*ray)
        r2 = u * u + v * v
        g = 1 + sum(k * r2**power for power, k in enumerate(radial, 1))
        return (
            u * g + 2 * p1 * u * v + p2 * (r2 + 2 * u * u) + sx * r2,
            v * g + 2 * p2 * u * v + p1 * (r2 + 2 * v * v) + sy * r2,
        )

    return project


ARIA = [0.02, -0.01, 0.003, 0.001, -2e-4, 1e-5, 0.004, -0.003, 0.002, -0.001, 0.003, 0.0005]


def aria(*ray):
    x, y = brown(equidistant, ARIA[:6])(*ray)
    (p0, p1, s0, s1, s2, s3), r2 = ARIA[6:], x * x + y * y
    return (
        x + p0 * (2 * x * x + r2) + 2 * p1 * x * y + s0 * r2 + s1 * r2**2,
        y + p1 * (2 * y * y + r2) + 2 * p0 * x * y + s2 * r2 + s3 * r2**2,
    )


def field_of_view(x, y, z):
    return np.array([x, y]) / math.hypot(x, y) * math.atan(2 * math.hypot(x, y) / z * math.tan(0.45)) / 0.9


def division(x, y, z):
    roots = np.roots([-0.2 * math.hypot(x, y), -z, math.hypot(x, y)])  # r / (1 - 0.2 r^2) = |x, y| / z
    return np.array([x, y]) / math.hypot(x, y) * roots.max()


def unified(x, y, z):
    return np.array([x, y]) / (0.6 * math.sqrt(1.1 * (x * x + y * y) + z * z) + 0.4 * z)


def panorama(x, y, z):
    return (math.atan2(x, z) / math.tau + 0.5) * WIDTH, (math.asin(y / math.hypot(x, y, z)) / math.pi + 0.5) * HEIGHT


RATIONAL = [0.3, -0.1, 0.01, -0.02, 0.05, 0.2, 0.1, -0.03]
PRISM = [0.03, -0.01, 0.004, -0.003, 0.002, -0.0002, 0.005, -0.002]
COLMAP = [  # by their numbers; the fisheyes with a focal length of 6 see more than 180 degrees
    ("SIMPLE_PINHOLE", [15], [], opencv()),
    ("PINHOLE", [15, 16], [], opencv()),
    ("SIMPLE_RADIAL", [9], [1.5], opencv(1.5)),  # for which OpenCV's inverse does not converge
    ("RADIAL", [15], [0.1, -0.05], opencv(0.1, -0.05)),
    ("OPENCV", [15, 16], RATIONAL[:4], opencv(*RATIONAL[:4])),
    ("OPENCV_FISHEYE", [6, 6.5], [0.03, -0.01, 0.002, 1e-4], brown(equidistant, [0.03, -0.01, 0.002, 1e-4])),
    ("FULL_OPENCV", [15, 16], RATIONAL, opencv(*RATIONAL)),
    ("FOV", [9, 10], [0.9], field_of_view),
    ("SIMPLE_RADIAL_FISHEYE", [15], [0.1], brown(equidistant, [0.1])),
    ("RADIAL_FISHEYE", [6], [0.02, 0.001], brown(equidistant, [0.02, 0.001])),
    ("THIN_PRISM_FISHEYE", [6, 6.5], PRISM, brown(equidistant, PRISM[:2] + PRISM[4:6], *PRISM[2:4], *PRISM[6:])),
    ("RAD_TAN_THIN_PRISM_FISHEYE", [6, 6.5], ARIA, aria),
    ("SIMPLE_DIVISION", [9], [-0.2], division),
    ("DIVISION", [9, 10], [-0.2], division),
    ("SIMPLE_FISHEYE", [6], [], equidistant),
    ("FISHEYE", [6, 6.5], [], equidistant),
    ("EUCM", [6, 6.5], [0.6, 1.1], unified),
    ("EQUIRECTANGULAR", [], [], panorama),
]


def pixels_of_rays(root, project, focal, **data):
    """Where the formula puts the rays that the first view is trained with."""
    camera = read(root, **data)[0].data.records("val")[0].camera
    rays = camera.all_rays()[1].double().numpy() @ camera.rotation.T
    found = np.array([project(*ray) for ray in rays])
    return found * focal + CENTRE if focal else found


@pytest.mark.parametrize("number", range(len(COLMAP)), ids=[case[0] for case in COLMAP])
def test_every_colmap_model_casts_the_rays_of_its_formula(tmp_path, number):
    model, focal, coefficients, project = COLMAP[number]
    values = [*focal, *CENTRE.tolist(), *coefficients] if focal else [WIDTH, HEIGHT]
    write_images(tmp_path, 2)
    write_colmap(folder := tmp_path / "sparse/0", ring(2), f"{model} {WIDTH} {HEIGHT} {' '.join(map(str, values))}")
    pixels_off = 1e-4 if int(cv2.__version__[0]) >= 5 else 1e-2  # OpenCV 4 inverts a strong distortion less closely
    np.testing.assert_allclose(pixels_of_rays(tmp_path, project, focal), CENTRES, atol=pixels_off)
    camera = read(tmp_path)[0].data.records("val")[0].camera
    np.testing.assert_allclose(
        camera.project(sum(camera.all_rays()).double().numpy()) + 0.5, CENTRES, atol=max(1e-3, pixels_off)
    )
    write(folder / "cameras.bin", struct.pack(f"<QiiQQ{len(values)}d", 1, 1, number, WIDTH, HEIGHT, *values))
    write(folder / "images.bin", bytes(8))
    assert read_model(folder, ".bin")[0] == read_model(folder, ".txt")[0]


def pinhole(x, y, z):
    return x / z, y / z


K4 = {"k1": -0.05, "k2": 0.1, "k3": -0.2, "k4": 0.15}
FISHEYE = {"camera_model": "OPENCV_FISHEYE"}
EIGHT = dict(zip(["k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"], RATIONAL, strict=True))


@pytest.mark.parametrize(
    ("fields", "focal", "project", "was_right"),
    [
        (K4, 12, brown(pinhole, K4.values()), False),
        ({"distortion_params": [*K4.values(), 0.01, 0.02]}, 12, brown(pinhole, K4.values(), 0.01, 0.02), False),
        (EIGHT, 15, opencv(*RATIONAL), False),
        (FISHEYE, 6, equidistant, False),
        (FISHEYE | {"k1": 0.1}, 15, brown(equidistant, [0.1]), True),
        (FISHEYE | {"p1": 0.02}, 15, brown(equidistant, p1=0.02), False),
        ({"is_fisheye": 1, "k4": 0.1}, 15, brown(equidistant, [0, 0, 0, 0.1]), False),
        ({"x_fov": 90}, 10, pinhole, False),
        ({"camera_model": "FISHEYE624", "distortion_params": ARIA}, 6, aria, None),
        ({"camera_model": "EQUIRECTANGULAR", "fl_x": 10, "fl_y": 12, "cx": 10, "cy": 6}, None, panorama, None),
        ({"latlong": True, "cx": 10, "cy": 6}, None, panorama, False),
    ],
)
def test_the_lenses_of_a_transforms_file(tmp_path, fields, focal, project, was_right):
    write_transforms(
        tmp_path, ring(2), **{"fl_x": 7 if "x_fov" in fields else focal or 7, "cx": 10.2, "cy": 5.9} | fields
    )
    np.testing.assert_allclose(now := pixels_of_rays(tmp_path, project, focal), CENTRES, atol=1e-4)
    if was_right is not None:
        before = pixels_of_rays(tmp_path, project, focal, reading=1)
        assert (before == now).all() if was_right else abs(before - now).max() > 0.01


def test_pixels_that_no_ray_reaches_are_left_out_on_the_host_and_on_a_device(tmp_path):
    task, said = read(write_transforms(tmp_path, fl_x=10, k1=-0.2))
    views, config = task.data.records("train"), task.job.data
    picture = load_picture(views[0], config)
    farthest = 10 * 2 / 3 / math.sqrt(3 * 0.2)  # the most that r (1 - 0.2 r^2) reaches
    assert picture.scored.tolist() == (np.linalg.norm(CENTRES - (10, 6), axis=1) < farthest).tolist()
    assert "gives the outermost pixels no ray" in said
    on_device = DeviceRays(views, 64, config)
    on_device.fill(torch.device("cpu"), 1, lambda name: None)
    torch.manual_seed(0)
    expected = task.data.training_samples().load(1)["directions"]
    torch.manual_seed(0)
    assert torch.equal(on_device.gather(on_device.load(1))["directions"], expected)
    with pytest.raises(InputError, match="gives most of its pixels no ray"):
        read(write_transforms(tmp_path, fl_x=10, k1=-9))
