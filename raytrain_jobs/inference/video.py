"""MP4 files that browsers and phones play."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import IO, Any, Self

import av
import numpy as np

from raytrain_jobs.inference.outputs import SOFTWARE

_BT_709 = 1
_TICK = Fraction(1, 90_000)


class Mp4Writer:
    def __init__(self, content: IO[bytes], rate: float) -> None:
        self._file, self._rate = av.open(content, "w", "mp4"), Fraction(rate).limit_denominator(1001)
        self._file.metadata["comment"] = SOFTWARE
        self._stream: Any = None
        self._tick = -1

    def add(self, pixels: np.ndarray, seconds: float | None = None) -> None:
        """uint8 [H, W, 3]. Give `seconds` with every frame or with none.

        H.264 halves the colour planes, so an odd side gets its last row or column twice.
        """
        even = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        if self._stream is None:
            self._stream = stream = self._file.add_stream("libx264", self._rate, options={"crf": "18"})
            stream.height, stream.width, stream.pix_fmt = *even.shape[:2], "yuv420p"
            # Without these, players guess the colours' matrix from the size.
            codec = stream.codec_context
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT_709
            if seconds is not None:
                codec.time_base = _TICK
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709")
        if seconds is not None:
            self._tick = max(self._tick + 1, round(seconds / _TICK))
            frame.pts, frame.time_base = self._tick, _TICK
        self._file.mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._file:
            if self._stream:
                self._file.mux(self._stream.encode())


def mp4_bytes(frames: Iterable[np.ndarray], rate: float) -> bytes:
    with Mp4Writer(content := io.BytesIO(), rate) as writer:
        for pixels in frames:
            writer.add(pixels)
    return content.getvalue()
