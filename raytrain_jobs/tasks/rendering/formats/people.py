"""ZJU-MoCap and EasyMocap: calibrated cameras around a moving person, with posed vertices."""

import io
import pickle
import re
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.config.text_files import MOST_BYTES, parse_yaml, read_text
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, child, find_images
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import assume, checking
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.views import PERSON_KEYS, Pose, SceneLayout, View

_ALLOWED = {"numpy": ("ndarray", "dtype"), "numpy._core.multiarray": ("_reconstruct", "scalar")}
_MALFORMED = (OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, pickle.UnpicklingError)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")  # NumPy 1's name
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, and only NumPy arrays are loaded")
        return super().find_class(module, name)


def reading(path: Path) -> AbstractContextManager[None]:
    return explained(_MALFORMED, f"Cannot read {path}", "save it as ZJU-MoCap does")


def load_pickled(path: Path) -> Any:
    """`numpy.load` would run whatever code the file names."""
    with reading(path), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
        return _ArraysOnly(file, encoding="latin1").load().item()


def read_sequence(
    sources: list[Path], frames: list[list[PurePosixPath]], cameras: list[Camera], config: RenderDataConfig
) -> SceneLayout:
    """`frames` has each camera's image. Without vertices, the first frame in use is a still scene."""
    root = sources[0].parent
    count, has_poses = len(cameras), any((root / name).is_dir() for name in ("vertices", "new_vertices"))
    first, last = config.frames or (0, len(frames) - 1)
    if not first <= last < len(frames):
        raise InputError(f"data.frames is {config.frames}; give [first, last], from 0 to {len(frames) - 1}.")
    training = config.train_cameras or list(range(0, count, max(2, -(-count // 4))))
    if max(training) >= count or len(set(training)) == count:
        raise InputError(f"data.train_cameras is {training}; name some, but not all, of 0 to {count - 1}.")

    if not has_poses:
        assume(f"{root} has no vertices/ folder, so frame {first} is taken as a still scene (data.frames).")
        last = first
    splits: dict[str, list[View]] = {"train": [], "val": []}
    for frame, images in enumerate(frames[first : last + 1]):
        with checking(root / images[0]):
            files = _pose_files(root, images[0]) if has_poses else ()
            sources, pose = [*sources, *files], _pose(*files, frame) if files else None
            for number, image in enumerate(images):
                if number in training or frame % config.val_frame_step == 0:
                    name, mask = f"frame{first + frame:04d}_view{number:04d}", _mask(root, image) if pose else None
                    view = View(name, root / image, cameras[number], mask, pose)
                    splits["train" if number in training else "val"] += [] if config.skips(name) else [view]
    return SceneLayout(splits, near=0.0 if has_poses else None, folder=root, sources=sources)


def _mask(root: Path, image: PurePosixPath) -> Path:
    folder = child(root, "mask_cihp", "mask", "masks") or root / "mask_cihp"
    names = [image, *[PurePosixPath(*image.parts[1:])] * (image.parts[0] == "images")]
    spellings = (folder / name.with_suffix(suffix) for suffix in (".png", *sorted(IMAGE_SUFFIXES)) for name in names)
    return next((path for path in spellings if path.is_file()), folder / names[-1].with_suffix(".png"))


def _pose_files(root: Path, image: PurePosixPath) -> tuple[Path, Path]:
    # Subjects 313 and 315 have the frame's number in the fifth field of a long name.
    with reading(root / image):
        file = f"{int(image.stem if image.stem.isdigit() else image.stem.split('_')[4])}.npy"
    fit = "" if (root / "vertices").is_dir() else "new_"
    return root / f"{fit}vertices" / file, root / f"{fit}params" / file


def _pose(vertices_path: Path, parameters_path: Path, frame: int) -> Pose:
    with reading(vertices_path):
        vertices = np.load(io.BytesIO(vertices_path.read_bytes())).reshape(-1, 3)
        if len(vertices) < 2 or not np.isfinite(vertices).all():
            raise ValueError("it needs finite vertices")
    parameters = load_pickled(parameters_path)
    with reading(parameters_path):
        rotation = Rotation.from_rotvec(np.array(parameters["Rh"]).reshape(3)).as_matrix()
        translation = np.array(parameters["Th"]).reshape(3)
    return Pose.from_arrays(frame, vertices, rotation, translation)


@data_format("zju_mocap", tasks=["rendering"], looks_like="annots.npy", keys=PERSON_KEYS, order=50)
def read_zju_mocap(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    """annots.npy has the cameras and lists the images."""
    if not (path := root / "annots.npy").is_file():
        return None
    annotations = load_pickled(path)
    with reading(path):
        frames = [[PurePosixPath(name) for name in frame["ims"]] for frame in annotations["ims"]]
        count = len(annotations["cams"]["K"])
        if not frames or any(len(frame) != count for frame in frames):
            raise ValueError(f"not every frame lists {count} images")
        sized = frames[min(config.first_frame, len(frames) - 1)]
        cameras = [_zju_camera(annotations["cams"], number, root / sized[number]) for number in range(count)]
    return read_sequence([path], frames, cameras, config)


def _zju_camera(calibration: dict[str, Any], number: int, image: Path) -> Camera:
    matrix, rotation, translation, distortion = (np.array(calibration[key][number], np.float64) for key in "KRTD")
    height, width = upright_size(image)
    lens = Lens.from_matrix(matrix.reshape(3, 3), width, height, tuple(distortion.reshape(5).tolist()))
    return Camera(lens, rotation.reshape(3, 3), translation.reshape(3) / 1000)


@data_format("easymocap", tasks=["rendering"], looks_like="intri.yml and extri.yml", keys=PERSON_KEYS, order=60)
def read_easymocap(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    """The calibration is in OpenCV's dialect of YAML, and each camera has a folder of frames."""
    intrinsics, extrinsics = child(root, "intri.yml"), child(root, "extri.yml")
    if not intrinsics or not extrinsics:
        return None
    inner, outer = _Calibration(intrinsics), _Calibration(extrinsics)
    films = []
    for name in inner.names():
        folder = child(child(root, "images"), name) or child(root, name)
        if not folder or not (images := find_images(folder)):
            place = root / "images" / name
            raise InputError(f"{intrinsics} names the camera {name}, which has no images in {place}; add them.")
        films.append(images)
    if len({len(images) for images in films}) != 1:
        raise InputError(f"The cameras in {root} have {[len(images) for images in films]} frames; give each the same.")
    cameras = [_easymocap_camera(name, inner, outer, film[0]) for name, film in zip(inner.names(), films, strict=True)]
    frames = [[PurePosixPath(*image.relative_to(root).parts) for image in frame] for frame in zip(*films, strict=True)]
    return read_sequence([extrinsics, intrinsics], frames, cameras, config)


class _Calibration:
    def __init__(self, path: Path) -> None:
        text = re.sub(r"^\s*%YAML.*|!!opencv-matrix", "", read_text(path, MOST_BYTES))
        values = parse_yaml(re.sub(r"(?m)^(\s*- *)(\d+) *$", r'\1"\2"', text), str(path))  # a camera may be called 01
        self._path, self.values = path, values if isinstance(values, dict) else dict[str, Any]()

    def names(self) -> list[str]:
        if not isinstance(self.values.get("names"), list):
            raise InputError(f"{self._path} has no list of names; calibrate with EasyMocap again.")
        return [str(name) for name in self.values["names"] if name != "none"]

    def matrix(self, key: str, *sizes: int) -> np.ndarray:
        try:
            values = np.array(self.values[key]["data"], np.float64)
        except (KeyError, TypeError, ValueError):
            values = np.zeros(0)
        if values.size not in sizes or not np.isfinite(values).all():
            raise InputError(f"{self._path} has no matrix {key} of {sizes[0]} numbers; add it.")
        return values.ravel()


def _easymocap_camera(name: str, inner: _Calibration, outer: _Calibration, image: Path) -> Camera:
    height, width = upright_size(image)
    distortion = tuple(inner.matrix(f"dist_{name}", 5, 4).tolist())
    lens = Lens.from_matrix(inner.matrix(f"K_{name}", 9).reshape(3, 3), width, height, distortion)
    if f"R_{name}" in outer.values:
        rotation = Rotation.from_rotvec(outer.matrix(f"R_{name}", 3)).as_matrix()
    else:
        rotation = outer.matrix(f"Rot_{name}", 9).reshape(3, 3)
    return Camera(lens, rotation, outer.matrix(f"T_{name}", 3))
