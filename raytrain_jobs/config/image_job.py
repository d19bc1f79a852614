"""Job settings of the tasks that run a timm backbone over images."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain_jobs.config.job import DataSection, FactorySection, Job, ModelSection, ReadingSection
from raytrain_jobs.config.section import Auto, Count, Fraction, Text, Whole, key_error


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


PIXEL_KEYS = ("channels", "nodata", "pages", "exif")
"""Those under `data` that say how a file is read, and may differ for other files."""
DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
"""Hugging Face repositories that `model.backbone` may name, each with the timm model that takes its weights."""
Globs = Annotated[list[Text], BeforeValidator(_as_list)]
_Scale = Annotated[list[float], Field(min_length=2, max_length=2)]


class ImageDataSection(ReadingSection, DataSection, FactorySection):
    format: str = "auto"
    images: Globs | None = None
    """Globs from `root` for the images, such as `*/photos/*`, where the layout does not tell."""
    labels: Globs | None = None
    """Which label files to read, as paths or globs from `root`, where there are several or the layout does not tell."""
    columns: Annotated[list[Text], Field(min_length=2, max_length=2)] | None = None
    """In shards: the Parquet columns or WebDataset extensions of the image and its labels, as [jpg, seg.png]."""
    stream: bool = False
    """For [large data](large-data.md): check only a sample before training, and never list the rows of shards."""
    tile: Annotated[int, Field(ge=32, le=8192)] | None = None
    """Read larger TIFFs as [windows](large-data.md#large-rasters) of up to this side, a sample each."""
    annotator: Text | Whole | None = None
    """Whose labels to read from Label Studio; by default each image's ground truth, or else its latest."""
    channels: Annotated[list[Whole], Field(min_length=1)] | Auto = "auto"
    """The bands to use, counted from 0; by default all, but for transparency."""
    scaling: list[_Scale] | Auto | None = "auto"
    """For each band, the values that become black and white; none for photographs. By default from the training set."""
    nodata: float | None = None
    """The pixel value that stands for no data, beside NaN and the one that a GeoTIFF names."""
    pages: Literal["auto", "slices", "channels", "first"] = "auto"
    """A TIFF's pages: `slices` are a sample each, the default where its mask has as many; `channels` are bands."""
    exif: Literal["auto", "apply", "ignore"] = "auto"
    """Whether images are turned by their EXIF orientation. `auto` turns them, and warns where labels may not follow."""
    keep_together: list[Literal["copies", "duplicates", "folders"]] | Auto = "auto"
    """What stays on one side of a split that is made here: Roboflow's `.rf.` copies, equal files, a folder's images."""
    val_fraction: Fraction | None = None
    """The share of the training images to validate on: 0.1 if the data has no validation split, which it replaces."""
    fold: Whole | None = None
    """For k-fold cross-validation: which part of the training images to validate on, counted from 0."""
    folds: Annotated[int, Field(ge=2)] = 5
    """How many such parts there are."""
    group_by: Text | None = None
    """Keeps a video's frames on one side: `prefix` (the name before its last number), `folder`, or a regex."""
    train_on: Literal["train", "val", "test"] = "train"
    """The data's split to train on, where it has none for training."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        self.check_factory("format", "images", "labels")
        if isinstance(self.scaling, list) and any(low >= high for low, high in self.scaling):
            raise key_error("scaling", f"is {self.scaling}; give each band a pair [low, high]")
        if self.reading == 1:
            self.refuse_unused("images", *PIXEL_KEYS, "scaling", "keep_together", because="while data.reading is 1")
            self.refuse_unused("stream", "tile", because="while data.reading is 1")
        if self.fold is None:
            self.refuse_unused("folds", because="without data.fold or the cross-validate command")
        elif self.fold >= self.folds:
            raise key_error("fold", f"is {self.fold}, and data.folds is {self.folds}; use 0 to {self.folds - 1}")
        else:
            self.refuse_unused("val_fraction", because="with data.fold")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            problem = f"is {self.group_by!r} ({error}); use prefix, folder or a regular expression"
            raise key_error("group_by", problem) from None
        return self

    @property
    def takes_photographs(self) -> bool:
        """For a resolved job: whether its input is 8-bit RGB."""
        return not (isinstance(self.scaling, list) or isinstance(self.channels, list))

    @property
    def input_channels(self) -> int:
        """Of a resolved job's model. One band is given to it three times."""
        listed = self.scaling if isinstance(self.scaling, list) else self.channels
        return len(listed) if isinstance(listed, list) and len(listed) > 1 else 3


class BackboneSection(ModelSection, FactorySection):
    backbone: str
    """Any timm model, such as resnet18 or resnet50.a1_in1k; or facebook/dinov2-small, -base or -large."""
    pretrained: bool = True
    """Start the backbone from its published weights, which are downloaded once."""
    freeze_backbone: bool = False
    """Keep the backbone's weights and norm statistics as they start."""
    trainable_blocks: Count | None = None
    """Train only this many of the backbone's last transformer or residual blocks, and freeze the rest of it."""
    final_norm: bool | Auto = "auto"
    """Keep a plain ViT's last LayerNorm. `auto` does for facebook/dinov2-*, and for the `linear` and `conv` heads."""
    norm: Literal["batch", "frozen", "sync"] = "batch"
    """`batch` norm by micro-batch, `frozen` throughout the model, or `sync` across GPUs."""
    window: Count | Auto | None = "auto"
    """Side of the sliding window for inference; none is whole images, and `auto` 768 above 2048 x 1024."""
    window_overlap: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The share of a window that the next one covers again."""

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if self.window is None:
            self.refuse_unused("window_overlap", because="when model.window is none")
        if self.factory:
            of_backbone = ("backbone", "pretrained", "freeze_backbone", "trainable_blocks", "final_norm")
            self.refuse_unused(*of_backbone, because="with a factory")
        if self.freeze_backbone:
            self.refuse_unused("trainable_blocks", because="while model.freeze_backbone is true")
        return self

    @property
    def wants_plain_vit(self) -> bool:
        """Whether a ViT is built as `PlainViT`. Jobs of 0.3 and before took it as any other timm model."""
        return self.final_norm != "auto" or self.backbone in DINOV2


class ImageJob(Job):
    inference_keys: ClassVar[tuple[str, ...]] = (
        "model.window",
        "model.window_overlap",
        *(f"data.{key}" for key in PIXEL_KEYS),
    )

    data: ImageDataSection
    model: BackboneSection

    def synchronises_norm(self) -> bool:
        return self.model.norm == "sync"

    def trains_backbone_blocks(self) -> bool:
        return "body" in self.trained_groups() and self.model.trainable_blocks != 1

    def trained_groups(self) -> tuple[str, ...]:
        if self.model.factory:
            return ("all",)
        return ("head", "cls") if self.model.freeze_backbone else ("body", "head", "cls")
