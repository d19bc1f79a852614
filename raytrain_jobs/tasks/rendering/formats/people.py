"""ZJU-MoCap, EasyMocap and People-Snapshot: a moving person before calibrated cameras, with posed vertices."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.config.text_files import MOST_BYTES, parse_yaml, read_text
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, child, find_images
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.validation import assume, checking
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.bodies import ArraysOnly, Motion, load_pickled, reading
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.views import PERSON_KEYS, SceneLayout, View


def read_sequence(
    sources: list[Path], frames: list[list[PurePosixPath]], cameras: list[Camera], config: RenderDataConfig
) -> SceneLayout:
    """`frames` has each camera's image. Without vertices, the first frame in use is a still scene."""
    root, count = sources[0].parent, len(cameras)
    first, last = _frames_in_use(config, len(frames))
    training = config.train_cameras or list(range(0, count, max(2, -(-count // 4))))
    if max(training) >= count or len(set(training)) == count:
        raise InputError(f"data.train_cameras is {training}; name some, but not all, of 0 to {count - 1}.")
    if not Motion(root).folder.is_dir():
        if config.test_frames:
            raise InputError(f"data.test_frames needs posed vertices, and {root} has no vertices/ folder; remove it.")
        assume(f"{root} has no vertices/ folder, so frame {first} is taken as a still scene (data.frames).")
        last = first
    held_out, step = sorted(set(range(count)).difference(training)), config.val_frame_step
    shots = {"train": (range(first, last + 1), sorted(set(training))), "val": (range(first, last + 1, step), held_out)}
    if config.test_frames:
        shots["test"] = _test_frames(config, last + 1, len(frames)), held_out
    return _layout(sources, frames, cameras, shots, config)


def _frames_in_use(config: RenderDataConfig, count: int) -> tuple[int, int]:
    first, last = config.frames or (0, (config.test_frames[0] if config.test_frames else count) - 1)
    if not first <= last < count:
        key = "frames" if config.frames else "test_frames"
        raise InputError(f"data.{key} is {getattr(config, key)}; give [first, last], from 0 to {count - 1}.")
    return first, last


def _test_frames(config: RenderDataConfig, least: int, count: int) -> range:
    first, last = config.test_frames or (0, 0)
    if not least <= first <= last < count:
        fix = f"give [first, last], from {least} to {count - 1}" if least < count else "end data.frames earlier"
        raise InputError(f"data.test_frames is {config.test_frames}, but must follow the frames in use; {fix}.")
    return range(first, last + 1, config.val_frame_step)


def _layout(
    sources: list[Path],
    frames: list[list[PurePosixPath]],
    cameras: list[Camera],
    shots: dict[str, tuple[range, list[int]]],
    config: RenderDataConfig,
) -> SceneLayout:
    """`shots` has each split's frames and cameras."""
    root, splits = sources[0].parent, {split: list[View]() for split in shots}
    has_poses = (motion := Motion(root)).folder.is_dir()
    for frame in sorted({frame for numbers, _ in shots.values() for frame in numbers}):
        with checking(root / frames[frame][0]):
            pose = None
            if has_poses:
                number = _number_of(root / frames[frame][0])
                sources, pose = [*sources, *motion.files(number)], motion.pose(number, frame - config.first_frame)
            for split, (numbers, of_cameras) in shots.items():
                for camera in of_cameras if frame in numbers else ():
                    name, image = f"frame{frame:04d}_view{camera:04d}", frames[frame][camera]
                    view = View(name, root / image, cameras[camera], _mask(root, image) if pose else None, pose)
                    splits[split] += [] if config.skips(name) else [view]
    return SceneLayout(splits, near=0.0 if has_poses else None, folder=root, sources=[*dict.fromkeys(sources)])


def _mask(root: Path, image: PurePosixPath) -> Path:
    folder = child(root, "mask_cihp", "mask", "masks") or root / "mask_cihp"
    names = [image, *[PurePosixPath(*image.parts[1:])] * (image.parts[0] in ("images", "image"))]
    spellings = (folder / name.with_suffix(suffix) for suffix in (".png", *sorted(IMAGE_SUFFIXES)) for name in names)
    return next((path for path in spellings if path.is_file()), folder / names[-1].with_suffix(".png"))


def _number_of(image: Path) -> int:
    # Subjects 313 and 315 have the frame's number in the fifth field of a long name.
    with reading(image):
        return int(image.stem if image.stem.isdigit() else image.stem.split("_")[4])


@data_format(
    "people_snapshot",
    tasks=["rendering"],
    looks_like="camera.pkl, params.npy, image/, mask/ and vertices/",
    keys=[key for key in PERSON_KEYS if key != "train_cameras"],
    order=LATER,
)
def read_people_snapshot(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    """One camera, so it is the frames after those in use that are held out."""
    if not (path := root / "camera.pkl").is_file():
        return None
    if not Motion(root).folder.is_dir() or not (images := sorted(find_images(root / "image"), key=_number_of)):
        fix = "make them with Neural Body's tools/process_snapshot.py, which needs SMPL"
        raise InputError(f"{root} is a People-Snapshot sequence without its frames or posed vertices; {fix}.")
    with reading(path), path.open("rb") as file:
        stored, (height, width) = ArraysOnly(file, encoding="latin1").load(), upright_size(images[0])
        focal, centre, distortion = (np.array(stored[f"camera_{key}"], np.float64).ravel().tolist() for key in "fck")
        (fx, fy), (cx, cy), (k1, k2, p1, p2, k3) = focal, centre, distortion
        if not (np.isfinite([*focal, *centre, *distortion]).all() and min(focal) > 0):
            raise ValueError("it needs finite numbers, and positive focal lengths")
    camera = Camera(Lens(width, height, fx, fy, cx, cy, distortion=(k1, k2, p1, p2, k3)), np.eye(3), np.zeros(3))
    first, last = _frames_in_use(config, len(images))
    end = config.test_frames[0] if config.test_frames else len(images)
    last -= 0 if config.frames else -(-end // 8)
    shots = {"train": (range(first, last + 1), [0]), "val": (range(last + 1, end, config.val_frame_step), [0])}
    if config.test_frames:
        shots["test"] = _test_frames(config, last + 1, len(images)), [0]
    if not shots["train"][0] or not shots["val"][0]:
        problem = f"{root} has one camera, so some of its first {end} frames must be left for validation"
        raise InputError(f"{problem}; end data.frames before frame {end - 1}.")
    found = f"With one camera, frames {first} to {last} train, and {last + 1} to {end - 1} are held out (data.frames)"
    assume(f"{found}. Of those, one in every data.val_frame_step validates.")
    return _layout(
        [path], [[PurePosixPath(*image.relative_to(root).parts)] for image in images], [camera], shots, config
    )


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
