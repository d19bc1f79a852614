"""The job file of a counting job. Its defaults are the original trainer's recipe."""

import math
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain_jobs.config.image_job import BackboneSection, ImageDataSection, ImageJob
from raytrain_jobs.config.job import FactorySection
from raytrain_jobs.config.section import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Probability,
    Range,
    Text,
    Whole,
    key_error,
)
from raytrain_jobs.data.format_key import format_key


def _read_end(end: object) -> object:
    if end in (math.inf, "inf", "none"):
        return None
    return int(end) if isinstance(end, float) and end.is_integer() else end


_UpperEnd = Annotated[Whole | None, BeforeValidator(_read_end)]
Bins = list[Annotated[list[_UpperEnd], Field(min_length=2, max_length=2)]]
_TRANSPORT_KEYS = ("ot_weight", "tv_weight", "ot_regularisation", "ot_iterations", "normalised_coordinates")


class CountAugmentConfig(FactorySection):
    crop: Count = 448
    """Side of the training crops."""
    scale: Range = Field(default=[1.0, 2.0])
    """A square this many times as large as the crop is cut out and resized to it."""
    overshoot: Probability = 0.0
    """Crops are drawn up to this share of their side beyond the image and moved back, so that edges are seen often."""
    near_points: Probability = 0.0
    """This share of the crops hold a randomly drawn point, so that more of the steps go to the crowded places."""
    flip: Probability = 0.5
    """Probability of a horizontal flip."""
    color_jitter: Probability = 0.1
    """Strength of random changes to brightness, contrast and saturation."""
    color_jitter_probability: Probability = 0.2
    """How often colours are changed."""
    blur_probability: Probability = 0.2
    """How often a 5 x 5 Gaussian blur is applied."""
    noise: Annotated[float, Field(ge=0, le=0.5)] = 0.001
    """The share of values that become salt, and likewise pepper."""
    noise_probability: Probability = 0.5
    """How often noise is added."""

    @model_validator(mode="after")
    def _check_augment(self) -> Self:
        self.check_factory(*self.own_keys())
        return self


class CountDataConfig(ImageDataSection):
    format: str = format_key("counting")
    """The layout of `root`."""
    categories: Annotated[list[Text], Field(min_length=1)] | None = None
    """The labels to count, where the files name them; by default all."""
    by_category: bool = False
    """Count each of the `categories` apart, with one model."""
    counted: Literal["auto", "points", "keypoints", "objects", "centres"] = "auto"
    """What counts among shapes: only `points`, all `keypoints` too, each of the `objects` once, or only `centres`."""
    units: Literal["auto", "pixels", "percent", "fraction"] = "auto"
    """Of x and y in tables and point files. `auto` is pixels unless they are marked with %, and asks if in doubt."""
    box_origin: Literal["auto", "corner", "centre", "two_corners"] = "auto"
    """What x and y are beside a width and a height, or a second corner; by default what keeps boxes in the image."""
    dots: Literal["auto", "pixels", "blobs", "values"] = "auto"
    """An object in a dot image: each of the marked `pixels` or `blobs`, or as many as a pixel's `values` say."""
    repeated_points: Literal["keep", "drop"] = "keep"
    """Whether a point that lies exactly on another one counts."""
    baseline_count: NonNegative | list[NonNegative] | Auto = "auto"
    """The constant guess that scores are shown beside, or a list by category; by default the training images' mean."""
    match_radius: Positive = 8.0
    """For precision, recall and F1: how many pixels a predicted point may lie from its label."""
    augment: CountAugmentConfig = Field(default_factory=CountAugmentConfig)

    @model_validator(mode="after")
    def _check_categories(self) -> Self:
        names, guess = self.category_names, self.baseline_count
        if names and not len(set(names)) == len(names) > 1:
            raise key_error("categories", f"is {names}, but data.by_category needs two or more, each named once")
        if not self.by_category and isinstance(guess, list):
            raise key_error("baseline_count", f"is {guess}; give one number, or set data.by_category=true")
        if self.by_category and guess != "auto" and not (isinstance(guess, list) and len(guess) == len(names)):
            fix = "list them in data.categories and give a number for each, or set it to auto"
            raise key_error("baseline_count", f"is {guess}, but the categories count apart; {fix}")
        return self

    @property
    def category_names(self) -> list[str]:
        """Of a resolved job: those that count apart, in the order of the model's maps."""
        return (self.categories or []) if self.by_category else []

    @property
    def density_maps(self) -> int:
        return len(self.category_names) or 1


class CountModelConfig(BackboneSection):
    backbone: str = "vgg19"
    """Any timm model, such as resnet18 or vgg19.tv_in1k; or facebook/dinov2-small, -base or -large."""
    stages: Count | None = None
    """Use only this many of the backbone's stages or a ViT's blocks; by default all but a VGG's last pooling."""
    decoder: list[Count] | None = None
    """Widths of the 3 x 3 convolutions after the backbone; by default [256, 128] on a VGG, and else none."""
    pyramid: Count | None = None
    """Width of a feature pyramid (FPN), which adds the backbone's finer stages to its last for more exact points."""
    reduction: Literal[8, 16, 32] = 8
    """Side of a block, in pixels."""
    downscale: Literal[1, 2, 4] = 1
    """The model shrinks images by this factor first, for large objects. All other sizes stay in the image's pixels."""
    head: Literal["regression", "classification", "zip", "clip"] | None = None
    """By default classification, or regression when `bins` is none."""
    bins: Bins | Auto | None = "auto"
    """Closed ranges of counts in a block, as [[0, 0], [1, 1], [2, null]]; by default from the training labels."""
    anchors: list[NonNegative] | Literal["average", "middle"] = "average"
    """The count that each bin stands for: its mean in the training labels, its midpoint, or a list."""
    whole_counts: bool = False
    """Round each image's count, and the constant that it is scored against. For images with few objects."""
    text_encoder: Text | None = None
    """The clip head's, from open_clip: `NAME:TAG` as in RN50-quickgelu:openai, `hf-hub:REPO` or `local-dir:DIR`."""
    text_width: Count | Auto = "auto"
    """The length of that encoder's embeddings. A run stores it, so that its weights load without open_clip."""
    prompt_type: Literal["word", "number"] = "word"
    """Whether the clip head's sentences give their counts in words or in digits."""
    prompt_tokens: Whole = 0
    """Visual prompt tuning (VPT): this many learned tokens join a ViT's patches. It goes with `freeze_backbone`."""
    deep_prompts: bool = True
    """Each of the ViT's blocks gets prompt tokens of its own; otherwise one set is carried through."""

    @property
    def wants_plain_vit(self) -> bool:
        return super().wants_plain_vit or self.head == "clip" or self.prompt_tokens > 0

    @property
    def needed_libraries(self) -> list[str]:
        """What a cluster's nodes need for this model alone."""
        return ["open_clip_torch"] * (self.head == "clip")

    @property
    def text_model(self) -> tuple[str, str | None]:
        """open_clip's name for the text encoder, and the tag or file of its weights unless the name has them."""
        name, _, tag = str(self.text_encoder).partition(":")
        return (f"{name}:{tag}", None) if name in ("hf-hub", "local-dir") else (name, tag or None)

    @property
    def has_text_weights(self) -> bool:
        name, tag = self.text_model
        return ":" in name or tag is not None

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        self.check_factory("stages", "prompt_tokens", "pyramid")
        is_vgg = self.backbone.startswith("vgg") and not self.factory
        self.stages = self.stages or (5 if is_vgg else None)
        self.decoder = ([256, 128] if is_vgg else []) if self.decoder is None else self.decoder
        self.head = self.head or ("regression" if self.bins is None else "classification")
        if self.head == "regression":
            self.refuse_unused("anchors", *(["bins"] if self.bins is not None else []), because="in regression")
            self.bins = None
        elif self.bins is None:
            raise key_error("bins", f"is none, but the {self.head} head needs bins; set it to auto")
        if isinstance(self.bins, list):
            _check_bins(self.bins)
        if isinstance(self.anchors, list) and (not isinstance(self.bins, list) or len(self.bins) != len(self.anchors)):
            raise key_error("anchors", f"is {self.anchors}; give model.bins too, with a bin for each anchor")
        return self

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if self.wants_plain_vit and self.head != "clip":
            self.refuse_unused("pyramid", because="on a plain ViT, which has one resolution")
        if not self.prompt_tokens:
            self.refuse_unused("deep_prompts", because="without model.prompt_tokens")
        if self.head != "clip":
            self.refuse_unused("text_encoder", "text_width", "prompt_type", because="unless model.head is clip")
        elif not self.text_encoder:
            raise key_error("text_encoder", "is missing; the clip head needs one, such as ViT-B-16-quickgelu:openai")
        elif self.pretrained and not self.has_text_weights:
            fix = "add their tag, as in ViT-B-16-quickgelu:openai, or set model.pretrained=false for random ones"
            raise key_error("text_encoder", f"is {self.text_encoder!r}, which names no weights; {fix}")
        return self


def _check_bins(bins: Bins) -> None:
    if len(bins) < 2 or bins[0] != [0, 0] or bins[-1][1] is not None:
        raise key_error("bins", f"is {bins}; start with [0, 0], and end with an open bin such as [4, null]")
    for (low, high), (following, _) in pairwise(bins):
        if low is None or high is None or high < low or following != high + 1:
            raise key_error("bins", f"has a gap or an overlap after {[low, high]}; give each count one bin")


class CountLossConfig(FactorySection):
    count_term: Literal["dmcount", "mae", "mse"] = "dmcount"
    """What compares the density map with the labels: the whole loss of regression, and a part of DACE."""
    count_weight: NonNegative = 1.0
    """Weight of that term; for ZIP, of the error in the total count."""
    ot_weight: NonNegative = 0.1
    """Weight of DM-Count's transport term, which is summed over a micro-batch."""
    tv_weight: NonNegative = 0.01
    """Weight of DM-Count's total variation."""
    ot_regularisation: Positive = 10.0
    """The transport's entropic regularisation."""
    ot_iterations: Count = 100
    """The most Sinkhorn iterations."""
    normalised_coordinates: bool = False
    """Measure transport in coordinates from -1 to 1, not in pixels."""
    multiscale_weight: NonNegative = 1.0
    """Weight of ZIP's absolute error at three scales."""

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        self.check_factory(*self.own_keys())
        if self.count_term != "dmcount":
            self.refuse_unused(*_TRANSPORT_KEYS, because=f"when loss.count_term is {self.count_term}")
        return self


class CountingJob(ImageJob):
    defaults: ClassVar[dict[str, Any]] = {
        "optimizer": {"name": "adam", "lr": 1e-4, "weight_decay": 1e-4},
        "schedule": {"name": "cosine"},
        "train": {"epochs": 100, "batch_size": 8},
    }

    inference_keys: ClassVar[tuple[str, ...]] = (*ImageJob.inference_keys, "model.whole_counts")

    data: CountDataConfig
    model: CountModelConfig = Field(default_factory=CountModelConfig)
    loss: CountLossConfig = Field(default_factory=CountLossConfig)

    def trained_groups(self) -> tuple[str, ...]:
        return (*["prompts"] * (self.model.prompt_tokens > 0), *super().trained_groups())

    @model_validator(mode="after")
    def _check_counting(self) -> Self:
        unused = ("count_term", *_TRANSPORT_KEYS) if self.model.head == "zip" else ("multiscale_weight",)
        self.loss.refuse_unused(*unused, because=f"with the {self.model.head} head", section="loss.")
        crop, block = self.data.augment.crop, self.model.reduction
        if crop % block:
            nearest = max(1, round(crop / block)) * block
            raise key_error("data.augment.crop", f"is {crop}, no multiple of model.reduction ({block}); try {nearest}")
        if self.model.head == "regression" and not self.loss.count_weight:
            raise key_error("loss.count_weight", "is 0, which leaves regression with no loss; remove it")
        return self
