"""MP4 files that browsers and phones play."""

import io
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain

import av
import numpy as np

from raytrain_jobs.inference.outputs import SOFTWARE

_BT_709 = 1


def mp4_bytes(frames: Iterable[np.ndarray], rate: float) -> bytes:
    """From uint8 [H, W, 3]. H.264 halves the colour planes, so an odd side gets its last row or column twice."""
    even = (np.pad(one, [(0, len(one) % 2), (0, one.shape[1] % 2), (0, 0)], "edge") for one in frames)
    first, content = next(even), io.BytesIO()
    with av.open(content, "w", "mp4") as file:
        file.metadata["comment"] = SOFTWARE
        stream = file.add_stream("libx264", Fraction(rate).limit_denominator(1001), options={"crf": "18"})
        stream.height, stream.width, stream.pix_fmt = *first.shape[:2], "yuv420p"
        # Without these, players guess the colours' matrix from the size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT_709
        for pixels in chain([first], even):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        file.mux(stream.encode())
    return content.getvalue()
