"""The images of a capture: a video's sharpest frames, or upright copies of photographs."""

import logging
import re
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from raytrain_jobs.data.images import opened, read_image, to_pillow
from raytrain_jobs.data.listing import stem_below
from raytrain_jobs.data.video import decoded, upright_pixels
from raytrain_jobs.errors import InputError

log = logging.getLogger(__name__)

LEAST_IMAGES = 3
LONGEST_SIDE = 1920
_A_SECOND, _LEAST_FRAMES, _MOST_FRAMES = 3, 40, 300
_JUDGED_SIDE = 640
_HDR_CURVES = (16, 18)  # PQ and HLG


def write_frames(video: Path, folder: Path) -> list[str]:
    """Returns what to tell the user. The video is read twice, so that only one frame is in memory."""
    sharpness, times, is_hdr = [], [], False
    for frame, stream in decoded(video):
        total = stream.frames
        shrink = min(1, _JUDGED_SIDE / max(frame.width, frame.height))
        size = {"width": max(1, round(frame.width * shrink)), "height": max(1, round(frame.height * shrink))}
        sharpness.append(cv2.Laplacian(frame.to_ndarray(format="gray", interpolation="AREA", **size), cv2.CV_32F).var())
        times.append(frame.time or 0.0)
        is_hdr |= frame.color_trc in _HDR_CURVES
        log.debug("Judging frames", extra={"progress": (len(times), total if total >= len(times) else None)})
    if len(times) < LEAST_IMAGES:
        raise InputError(f"{video} has only {len(times)} frames; give a video, or a folder of photographs.")
    count = min(len(times), _MOST_FRAMES, max(_LEAST_FRAMES, round(_A_SECOND * (max(times) - min(times)))))
    picks = sharpest(np.array(sharpness), count)
    for number, (frame, _) in enumerate(decoded(video)):
        if number in picks:
            image = Image.fromarray(upright_pixels(frame))
            _save(image, folder / f"frame_{number:06d}.jpg", Image.Exif())
        log.debug("Saving frames", extra={"progress": (number + 1, len(times))})
    notes = [f"{count} of the {len(times)} frames of {video.name} are used: the sharpest of each stretch."]
    return notes + ["The video is HDR and is not tone-mapped, so colours will be pale; film with HDR off."] * is_hdr


def sharpest(sharpness: np.ndarray, count: int) -> set[int]:
    """One from each of `count` equal stretches, so that blur opens no gap."""
    return {int(part[sharpness[part].argmax()]) for part in np.array_split(np.arange(len(sharpness)), count)}


def copy_photographs(photographs: list[Path], root: Path, folder: Path, skips_faulty: bool) -> dict[Path, object]:
    """Returns, for each that was copied, something that is equal where the lenses seem to be."""
    lenses, names = dict[Path, object](), set[str]()
    for done, path in enumerate(photographs, start=1):
        try:
            pixels = read_image(path, "RGBA")
        except InputError as error:
            if skips_faulty:
                continue
            raise InputError(f"{error} data.skip_faulty=true leaves it out.") from error
        with opened(path) as stored:
            exif = stored.getexif()
            focal_length = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLength)
        # COLMAP takes its first focal length from the tags. They also say where, which a scene should not pass on.
        kept = Image.Exif()
        kept.update({tag: exif[tag] for tag in (ExifTags.Base.Make, ExifTags.Base.Model) if tag in exif})
        tags = exif.get_ifd(ExifTags.IFD.Exif).items()
        wanted = (ExifTags.Base.FocalLength, ExifTags.Base.FocalLengthIn35mmFilm)
        kept[ExifTags.IFD.Exif] = {tag: value for tag, value in tags if tag in wanted}
        is_opaque = bool((pixels[3] == 255).all())
        name = re.sub(r"[^\w.-]", "_", stem_below(path, root))  # COLMAP's lists are split at spaces
        while name.casefold() in names:
            name += "_"
        names.add(name.casefold())
        _save(to_pillow(pixels[:3] if is_opaque else pixels), folder / f"{name}.{'jpg' if is_opaque else 'png'}", kept)
        lenses[path] = pixels.shape, str(focal_length), exif.get(ExifTags.Base.Model)
        log.debug("Copying photographs", extra={"progress": (done, len(photographs))})
    return lenses


def _save(image: Image.Image, path: Path, exif: Image.Exif) -> None:
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    image.save(path, quality=95, subsampling=0, exif=exif)
