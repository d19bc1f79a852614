"""Checks of image files that every task needs."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from raytrain_jobs.engine.findings import warn
from raytrain_jobs.vision.images import read_image, upright_size
from raytrain_jobs.vision.scan import scan

_DARK = "dark "


def image_sizes(root: str, images: Sequence[Path]) -> list[Sequence[int] | None]:
    """(height, width), from the headers."""
    return scan("Reading image headers", root, images, upright_size, lambda image: [image])


def warn_of_shared_files(train: Sequence[Path], val: Sequence[Path]) -> None:
    warn("In both train and val, which flatters the score", sorted(set(train) & set(val), key=str))


def check_pixels(root: str, splits: Mapping[str, Sequence[Path]]) -> None:
    """Decodes every image, and finds those that another split has under another name."""
    images = list(dict.fromkeys(image for images in splits.values() for image in images))
    digests = dict(zip(images, scan("Decoding images", root, images, _digest, lambda image: [image]), strict=True))
    dark = [image for image, digest in digests.items() if digest and digest.startswith(_DARK)]
    warn("Nearly black, as 12-bit values in a 16-bit file are; stretch them to the full range", dark)
    places: dict[str, dict[str, Path]] = defaultdict(dict)
    copies: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for split, members in splits.items():
        for image in filter(digests.get, members):
            for other, original in places[digests[image]].items():
                if other != split and (original != image or split == "test"):
                    copies[other, split] += [original, image]
            places[digests[image]].setdefault(split, image)
    for (first, second), files in copies.items():
        warn(f"The same image is in both {first} and {second}, which flatters the score", list(dict.fromkeys(files)))


def _digest(image: Path) -> str:
    pixels = read_image(image).permute(1, 2, 0).contiguous().numpy()
    return _DARK * int(0 < pixels.max() <= 16) + hashlib.blake2b(pixels.data, digest_size=12).hexdigest()
