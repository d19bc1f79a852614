"""An image model as an ONNX graph, checked against PyTorch."""

import json
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.config.image_job import ImageDataSection, ImageJob
from raytrain_jobs.data.bands import scaled
from raytrain_jobs.errors import InputError, RunError

log = logging.getLogger(__name__)
_TRACED_SHAPE = (2, 203, 277)
_CHECKED_SHAPES = ((1, 96, 128), (3, 331, 150))
_FREE_AXES = {0: "batch", 1: "height", 2: "width"}
_TOLERANCE = 2e-3


class _Graph(nn.Module):
    def __init__(
        self, model: nn.Module, outputs: Callable[[Tensor], dict[str, Tensor]], config: ImageDataSection
    ) -> None:
        super().__init__()
        self.model, self._outputs, self._nodata = model, outputs, config.nodata
        self._scaling = config.scaling if isinstance(config.scaling, list) else None
        self._bands = 3 if config.takes_photographs else len(self._scaling or config.channels)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        """From [B, H, W, bands]: uint8, or with a scaling float32 in the files' units."""
        bands = image.permute(0, 3, 1, 2).float()
        if self._scaling:
            bands = scaled(
                bands if self._nodata is None else bands.masked_fill(bands == self._nodata, torch.nan), self._scaling
            )
        return self._outputs(self.model(bands.repeat(1, 3, 1, 1) if self._bands == 1 else bands))

    def random_images(self, shape: tuple[int, ...]) -> Tensor:
        pixels = torch.randint(
            256, (*shape, self._bands), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
        if self._scaling is None:
            return pixels
        low, high = torch.tensor(self._scaling).T
        return torch.lerp(low, high, pixels / 255)


def write_onnx(
    model: nn.Module, job: ImageJob, outputs: Callable[[Tensor], dict[str, Tensor]], metadata: dict[str, Any], out: Path
) -> Path:
    """`outputs` makes the graph's from the model's. `out` is the file, or else a folder for model.onnx."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("format is onnx, which needs more libraries; install this package's [onnx] extra.")
    config, path = job.model, out if out.suffix.lower() == ".onnx" else out / "model.onnx"
    if isinstance(config.window, int) or getattr(config, "flip", False) or getattr(config, "scales", [1.0]) != [1.0]:
        log.warning("The graph sees each image once and whole: windows, flips and scales are not part of it.")
    graph = _Graph(model.cpu(), outputs, job.data).eval()
    bands = {} if job.data.takes_photographs else job.data.model_dump(include={"channels", "scaling"})
    content = _export(graph, {"task": job.task, **metadata, **bands})
    _check(graph, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _export(graph: _Graph, metadata: dict[str, Any]) -> bytes:
    example = graph.random_images(_TRACED_SHAPE)
    names: dict[str, Any] = {"input_names": ["image"], "output_names": list(graph(example))}
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(graph, (example,), dynamic_shapes=(_FREE_AXES,), verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise RunError(f"PyTorch cannot export this model with a free image size: {cause}") from error
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value if isinstance(value, str) else json.dumps(value))
    return proto.SerializeToString()


def _check(graph: _Graph, content: bytes) -> None:
    import onnxruntime

    for shape in _CHECKED_SHAPES:
        images = graph.random_images(shape)
        failed = f"The exported graph is wrong for images of {shape[2]} x {shape[1]}, and is not written"
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            outputs = session.run(None, {"image": images.numpy()})
        except Exception as error:  # onnxruntime's errors have no common base
            raise RunError(f"{failed}: {str(error)[:300]}") from error
        for (name, expected), found in zip(graph(images).items(), outputs, strict=True):
            wanted = expected.numpy()
            # A class may differ where two are tied; their probabilities are compared.
            tolerance = _TOLERANCE * abs(wanted).max() if expected.is_floating_point() else 2**31
            if found.shape != wanted.shape or not np.allclose(found, wanted, _TOLERANCE, tolerance):
                raise RunError(f"{failed}: its {name} differs from PyTorch's.")
