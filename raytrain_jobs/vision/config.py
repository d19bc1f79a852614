"""Job settings of the tasks that run a timm backbone over images."""

from typing import Annotated, Literal, Self

import timm
from pydantic import Field, model_validator

from raytrain_jobs.config.job import DataSection, Job
from raytrain_jobs.config.section import Auto, Count, Fraction, Section, key_error
from raytrain_jobs.vision.backbones import similar_backbones


class SplitDataSection(DataSection):
    val_fraction: Fraction | None = None
    """The share of the training images to validate on, where the data has no validation split: 0.1 by default."""


class BackboneSection(Section):
    backbone: str
    """Any timm model, such as resnet18 or resnet50.a1_in1k."""
    pretrained: bool = True
    """Start the backbone from timm's weights, which are downloaded once."""
    freeze_backbone: bool = False
    """Keep the backbone's weights and norm statistics as they start."""
    norm: Literal["batch", "frozen", "sync"] = "batch"
    """Batch norm by micro-batch, frozen throughout the model, or across GPUs."""
    window: Count | Auto | None = "auto"
    """Side of the sliding window for inference; none is whole images, and `auto` tiles only very large ones."""
    window_overlap: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The share of a window that the next one covers again."""

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if self.window is None:
            self.refuse_unused("window_overlap", because="when model.window is none")
        if not timm.is_model(self.backbone):
            raise key_error(
                "backbone", f"is {self.backbone!r}, which timm does not have; try {similar_backbones(self.backbone)}"
            )
        try:
            weights = timm.get_pretrained_cfg(self.backbone)
        except RuntimeError:
            raise key_error(
                "backbone",
                f"is {self.backbone!r}, with a tag that timm does not have; try {similar_backbones(self.backbone)}",
            ) from None
        if self.pretrained and not (weights and weights.has_weights):
            raise key_error("pretrained", f"is true, but timm has no weights for {self.backbone}; set it to false")
        return self


class ImageJob(Job):
    inference_keys = ("model.window", "model.window_overlap")

    model: BackboneSection

    def synchronises_norm(self) -> bool:
        return self.model.norm == "sync"

    def trained_groups(self) -> tuple[str, ...]:
        return ("head", "cls") if self.model.freeze_backbone else ("body", "head", "cls")
