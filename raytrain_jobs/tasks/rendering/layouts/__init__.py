"""Recognises a data set's layout, and reads its views."""

from pathlib import Path

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.transforms import read_blender, read_transforms
from raytrain_jobs.tasks.rendering.layouts.zju_mocap import read_zju_mocap
from raytrain_jobs.tasks.rendering.records import Layout

_PERSON_KEYS = ("train_cameras", "frames", "val_frame_step", "silhouette_share", "boundary_band")
# The file that marks a layout, its reader, and the keys that it has no use for.
_LAYOUTS = {
    "blender": ("transforms_train.json", read_blender, _PERSON_KEYS),
    "transforms": ("transforms.json", read_transforms, _PERSON_KEYS),
    "zju_mocap": ("annots.npy", read_zju_mocap, ("holdout_every",)),
}


def read_layout(config: Data) -> Layout:
    root = Path(config.root)
    candidates = {name: entry for name, entry in _LAYOUTS.items() if config.format in ("auto", name)}
    for name, (marker, read, unused_keys) in candidates.items():
        if (root / marker).is_file():
            for key in unused_keys:
                if getattr(config, key) != Data.model_fields[key].default:
                    raise InputError(
                        f"data.{key} is {getattr(config, key)}, but has no effect on {name} data; remove it."
                    )
            return read(root, config)
    expected = " or ".join(marker for marker, *_ in candidates.values())
    raise InputError(f"data.root is {root}, which has no layout of data.format {config.format}; it needs {expected}.")
