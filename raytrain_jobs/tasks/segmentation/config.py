"""The job file of a segmentation job. Its defaults are the original trainer's VOC recipe."""

from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from raytrain_jobs.config.image_job import DINOV2, BackboneSection, Globs, ImageDataSection, ImageJob
from raytrain_jobs.config.job import FactorySection
from raytrain_jobs.config.section import Auto, Count, NonNegative, Probability, Range, Text, Whole, key_error
from raytrain_jobs.data.format_key import format_key

Architecture = Literal[
    "conv",
    "deeplabv3",
    "deeplabv3plus",
    "dpt",
    "fpn",
    "linear",
    "linknet",
    "manet",
    "pan",
    "pspnet",
    "segformer",
    "smp_deeplabv3",
    "unet",
    "unetplusplus",
    "upernet",
]
_MOST = 2**15 - 1
_ClassNames = Annotated[list[Text], Field(min_length=2, max_length=_MOST)]
_Values = Annotated[list[Whole], Field(min_length=2)]
_Colours = Annotated[list[Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]], Field(min_length=2)]
_DILATED = ("deeplabv3", "deeplabv3plus", "smp_deeplabv3")
_OWN_ARCHITECTURES = {"deeplabv3": ("head_channels", "pooling"), "conv": ("head_channels",), "linear": ()}
"""Those that are not segmentation-models-pytorch's, each with the keys of its head."""


class SegAugmentConfig(FactorySection):
    crop: Count = 512
    """Side of the training crops."""
    method: Literal["resized_crop", "scale_crop"] = "resized_crop"
    """Cut out a share of the image and resize it to the crop (VOC), or zoom and then cut (Cityscapes)."""
    scale: Range | None = None
    """The share of the area, by default [0.5, 2]; for `scale_crop` the zoom, by default [0.7, 2]."""
    aspect: Range | None = None
    """Width over height of the cut, by default [3/4, 4/3]; for `scale_crop` [1, 1]."""
    rare_class_sampling: Probability = 0.0
    """The share of crops that are moved onto a pixel of one of the image's classes, more often the smaller it is."""
    flip: Probability = 0.5
    """Probability of a horizontal flip."""
    vertical_flip: Probability = 0.0
    """Probability of a vertical flip."""
    rotate90: Probability = 0.0
    """Probability of a rotation by 0, 90, 180 or 270 degrees, drawn evenly."""
    elastic: Annotated[float, Field(ge=0, le=32)] = 0.0
    """Elastic warp: the standard deviation, in pixels, of how far the nodes of a grid of about 64 pixels move."""
    color_jitter: Probability = 0.0
    """Strength of random changes to brightness, contrast and saturation."""
    blur_probability: Probability = 0.0
    """How often a Gaussian blur is applied, with a sigma of 0.3 to 1.5 pixels."""
    gaussian_noise: Probability = 0.0
    """The largest standard deviation of added noise, as a share of the range from black to white."""

    @model_validator(mode="after")
    def _fill_ranges(self) -> Self:
        self.check_factory(*(key for key in self.own_keys() if key != "crop"))
        if self.factory:
            return self
        is_voc = self.method == "resized_crop"
        self.scale = self.scale or ([0.5, 2.0] if is_voc else [0.7, 2.0])
        self.aspect = self.aspect or ([3 / 4, 4 / 3] if is_voc else [1.0, 1.0])
        return self


class SegDataConfig(ImageDataSection):
    format: str = format_key("segmentation")
    """The layout of `root`."""
    classes: _ClassNames | Annotated[int, Field(ge=2, le=_MOST)] | Auto = "auto"
    """Class names in the order of their mask values, or their number; by default the layout's or the masks'."""
    masks: Globs | None = None
    """Globs from `root` for the masks, such as `**/1st_manual/*`, where the layout does not tell."""
    categories: Annotated[list[Text], Field(min_length=1)] | None = None
    """The labels to draw from files of shapes; by default all."""
    ignore: Whole | Annotated[int, Field(lt=0)] | Auto | None = "auto"
    """The mask value that is neither trained on nor scored: 11 in CamVid, and else 255 unless that is a class."""
    mask_values: Literal["auto", "index", "binary", "nonzero", "alpha"] | _Values | _Colours = "auto"
    """The class's `index`; a foreground that is `binary` (from 128), `nonzero` or `alpha`; or each class's value."""
    unknown_colors: Literal["refuse", "ignore"] = "refuse"
    """For colour masks: what becomes of a colour that the table lacks."""
    augment: SegAugmentConfig = Field(default_factory=SegAugmentConfig)

    @model_validator(mode="after")
    def _check_masks(self) -> Self:
        self.check_factory("masks", "categories")
        if self.reading == 1:
            self.refuse_unused("masks", "categories", because="while data.reading is 1")
        return self

    @property
    def has_listed_colours(self) -> bool:
        return isinstance(self.mask_values, list) and isinstance(self.mask_values[0], str)

    @property
    def class_names(self) -> list[str]:
        """Of a resolved job."""
        return cast(list[str], self.classes)


class SegModelConfig(BackboneSection):
    backbone: str = "resnext101_32x8d"
    """Any timm model, such as resnet18 or resnet50.a1_in1k; or facebook/dinov2-small, -base or -large."""
    architecture: Architecture = "deeplabv3"
    """The original's DeepLabV3, a `linear` or light `conv` head for ViTs, or one of segmentation-models-pytorch."""
    output_stride: Literal[8, 16] = 8
    """Stride of the backbone's features, for the DeepLab architectures."""
    head_channels: Count = 256
    """Width of the `deeplabv3` and `conv` heads."""
    pooling: Literal["sliding", "global"] = "sliding"
    """The `deeplabv3` head's image pooling at inference: a mean over the size of a crop, or over everything."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for segmentation-models-pytorch, such as decoder_channels; or settings for your factory."""
    flip: bool = False
    """Test-time augmentation: average the class probabilities with those of the mirrored image."""
    scales: Annotated[list[Annotated[float, Field(ge=0.1, le=4)]], Field(min_length=1)] = Field(default=[1.0])
    """Test-time augmentation: average the class probabilities over the image at these sizes."""

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        if self.factory:
            self.check_factory("architecture", "output_stride", "head_channels", "pooling")
            return self
        used = _OWN_ARCHITECTURES.get(self.architecture)
        if used is None and self.backbone in DINOV2:
            fix = f"use conv, or another backbone: 'model={{architecture: {self.architecture}, backbone: resnet18}}'"
            raise key_error("architecture", f"is {self.architecture}, which cannot take {self.backbone}; {fix}")
        unused = [key for key in ("head_channels", "pooling") if key not in (used or ())]
        unused += ["final_norm"] if used is None else ["options"]
        unused += [] if self.architecture in _DILATED else ["output_stride"]
        self.refuse_unused(*unused, because=f"on {self.architecture}")
        return self

    @property
    def wants_plain_vit(self) -> bool:
        return super().wants_plain_vit or self.architecture in ("linear", "conv")


class SegLossConfig(FactorySection):
    reduction: Literal["mean", "hard_mining"] = "mean"
    """Average the cross-entropy over labelled pixels, or over each image's hardest pixels."""
    hard_fraction: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of pixels that hard mining keeps."""
    class_weights: list[NonNegative] | None = None
    """A weight for each class, in the cross-entropy and focal terms."""
    cross_entropy: NonNegative = 1.0
    """Weight of the cross-entropy term."""
    dice: NonNegative = 0.0
    """Weight of the soft Dice term."""
    focal: NonNegative = 0.0
    """Weight of the focal term."""
    focal_gamma: NonNegative = 2.0
    """The focal term's exponent."""

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        self.check_factory(*self.own_keys())
        if not (self.cross_entropy or self.dice or self.focal):
            raise key_error("cross_entropy", "is 0, as are loss.dice and loss.focal; give one of them a weight")
        if self.reduction == "mean":
            self.refuse_unused("hard_fraction", because="unless loss.reduction is hard_mining")
        if not self.focal:
            self.refuse_unused("focal_gamma", because="while loss.focal is 0")
        if not (self.cross_entropy or self.focal):
            self.refuse_unused("reduction", "class_weights", because="on the Dice term")
        return self


class SegmentationJob(ImageJob):
    inference_keys = (*ImageJob.inference_keys, "model.flip", "model.scales")
    defaults: ClassVar[dict[str, Any]] = {
        "optimizer": {"name": "sgd", "lr": 0.007, "weight_decay": 1e-4},
        "schedule": {"name": "poly"},
        "train": {"epochs": 30, "batch_size": 8},
    }

    data: SegDataConfig
    model: SegModelConfig = Field(default_factory=SegModelConfig)
    loss: SegLossConfig = Field(default_factory=SegLossConfig)

    def trained_groups(self) -> tuple[str, ...]:
        groups = super().trained_groups()
        return tuple(name for name in groups if name != "head") if self.model.architecture == "linear" else groups
