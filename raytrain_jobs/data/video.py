"""Decodes a video, one frame at a time."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from raytrain_jobs.data.images import MOST_PIXELS
from raytrain_jobs.errors import InputError, explained

log = logging.getLogger(__name__)
_USUAL_RATE = 25
_MOST_SECONDS_SHORT = 0.5  # the sound may be a little longer


class Frame(NamedTuple):
    number: int
    seconds: float
    """Since the first frame."""
    pixels: np.ndarray
    rate: float
    """Of the video, in frames a second."""


def upright_frames(video: Path) -> Iterator[Frame]:
    start, seconds, declared = None, 0.0, 0.0
    for number, (frame, stream) in enumerate(decoded(video)):
        rate = float(stream.guessed_rate or _USUAL_RATE)
        seconds = number / rate if frame.time is None else frame.time
        declared = (stream.container.duration or 0) / av.time_base
        start = seconds if start is None else start
        yield Frame(number, seconds - start, upright_pixels(frame), rate)
    if start is None:
        raise InputError(f"{video} has no frame that can be read; export it again.")
    if (found := seconds - start + 1 / rate) < declared - _MOST_SECONDS_SHORT:
        log.warning("The frames of %s end after %.1f of its %.1f seconds; it may be cut off.", video, found, declared)


def upright_pixels(frame: av.VideoFrame) -> np.ndarray:
    """uint8 [H, W, 3]. A phone stores its frames as the sensor lies, with the turn that a player is to make."""
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def decoded(video: Path) -> Iterator[tuple[av.VideoFrame, av.VideoStream]]:
    fix = "give a video such as .mp4 or .mov, or a folder"
    # As a stream of bytes and with no protocol, so that a playlist cannot make FFmpeg open anything else.
    with (
        explained((av.FFmpegError, IndexError), f"Cannot read {video} as a video", fix),
        video.open("rb") as content,
        av.open(content, options={"protocol_whitelist": "none"}, metadata_errors="replace") as file,
    ):
        stream = file.streams.video[0]
        if stream.width * stream.height > MOST_PIXELS:
            raise InputError(f"The frames of {video} have more than {MOST_PIXELS:,} pixels; export it smaller.")
        stream.thread_type = "SLICE"  # threads that take a frame each can lose a decoding error
        for packet in file.demux(stream):
            try:
                yield from ((frame, stream) for frame in packet.decode())
            except av.InvalidDataError:
                log.warning("Some frames of %s are damaged, and are left out.", video)
