"""The job file of a rendering job. A sample is a ray, or for splats a view."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raytrain_jobs.config.job import DataSection, FactorySection, Job, ModelSection, ReadingSection, largest_divisor
from raytrain_jobs.config.optimization import DEFAULT_LR, TorchSchedule
from raytrain_jobs.config.section import Auto, Count, NonNegative, Positive, Probability, Text, Whole, key_error
from raytrain_jobs.data.format_key import format_key


def _check_box(corners: list[list[float]]) -> list[list[float]]:
    if [len(corner) for corner in corners] != [3, 3] or any(low >= high for low, high in zip(*corners, strict=True)):
        raise ValueError("two corners, [[x, y, z], [X, Y, Z]], the lower one first")
    return corners


Box = Annotated[list[list[float]], AfterValidator(_check_box)]
_Samples = Annotated[int, Field(ge=3)]


_Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]
_Row = Annotated[list[float], Field(min_length=4, max_length=4)]
_Point = Annotated[list[float], Field(min_length=3, max_length=3)]
Exif = Literal["auto", "apply", "ignore"]
PoseConvention = Literal["camera_to_world", "world_to_camera", "opencv_camera_to_world", "opencv_world_to_camera"]


class RenderDataConfig(ReadingSection, DataSection, FactorySection):
    format: str = format_key("rendering")
    """The layout of `root`; `transforms` is instant-ngp's and nerfstudio's."""
    colmap_model: Text = "auto"
    """The folder of the COLMAP model, such as `sparse/1`; by default the one that poses the most images."""
    poses: Literal["auto", PoseConvention] = "auto"
    """What a `transform_matrix` is; `opencv` has y down and z forward. `auto` is camera-to-world, and checks that."""
    exif: Exif = "auto"
    """Whether photographs are turned by their EXIF orientation; by default only if their cameras' sizes say so."""
    masks: Text | None = "auto"
    """A folder of masks for a scene, named as its images are; black is left out. By default the camera file's."""
    origin: _Point | Auto | None = "auto"
    """The point that the field is laid out around. `auto` takes one for poses that are too far out for float32."""
    scale: Positive = 1.0
    """Resizes the images and their intrinsics."""
    background: Literal["auto", "white", "black"] = "auto"
    """What empty space shows; by default white for Blender scenes, and else black."""
    box: Box | Auto = "auto"
    """The part of the world that holds a scene; by default the layout's, or found from the cameras."""
    near: NonNegative | Auto = "auto"
    """The least depth in a scene: 2 for Blender, or from the data. Raise it if floaters form near the cameras."""
    warp: Annotated[list[_Row], Field(min_length=4, max_length=4)] | Auto | None = "auto"
    """A projective matrix from the world, less `origin`, to NDC. `auto` makes one for forward-facing captures."""
    views_per_micro_batch: Count | None = None
    """How many views a micro-batch draws its rays from: about 16 for scenes, and 1 for Neural Body."""
    holdout_every: Annotated[int, Field(ge=2)] = 8
    """Where a scene names no validation views, every so many are held out."""
    train_cameras: Annotated[list[Whole], Field(min_length=1)] | None = None
    """For a person, counted from 0; the others are held out. By default four, evenly spaced."""
    frames: Annotated[list[Whole], Field(min_length=2, max_length=2)] | None = None
    """For a person: the first and last frame to use, counted from 0."""
    test_frames: Annotated[list[Whole], Field(min_length=2, max_length=2)] | None = None
    """For a person: the first and last of later frames, whose poses are never trained on. They are the test split."""
    val_frame_step: Count = 30
    """For a person: every so many frames are scored."""
    silhouette_share: Probability = 0.5
    """For a person: the share of rays drawn from the silhouette; the others come from the whole box."""
    boundary_band: Whole = 5
    """For a person: the width, in stored pixels, of the silhouette's edge that is not trained on."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        self.check_factory("format")
        return self

    @property
    def first_frame(self) -> int:
        return self.frames[0] if self.frames else 0

    @property
    def shift(self) -> list[float]:
        """What the field's coordinates lack of the user's."""
        return self.origin if isinstance(self.origin, list) else [0.0, 0.0, 0.0]

    def skips(self, name: str) -> bool:
        return isinstance(self.skip_faulty, list) and name in self.skip_faulty


class FieldSection(ModelSection):
    chunk: Count = 4096
    """Rays that are rendered at once, outside training."""
    supersampling: Count = 1
    """Outside training, a pixel is the mean of this many rays, squared, which smooths its edges."""
    mesh_voxel: Positive | None = None
    """Spacing of an exported mesh's lattice: 5 mm for a person, and 1/256 of a scene."""
    mesh_density: Positive | None = None
    """The density of an exported surface: 5 for a person, and 30 over the box's longest side for a scene."""


class Grid(FieldSection):
    name: Literal["grid"]
    resolution: Annotated[int, Field(ge=4)] = 32
    """The grid starts with this number, cubed, of voxels."""
    growth: list[_Pair] = Field(default=[[200, 64], [500, 100], [1000, 150]])
    """Pairs [step, resolution]: then the grid is cropped to what is solid, refined, and emptied elsewhere."""


class Nerf(FieldSection, FactorySection):
    name: Literal["nerf"]
    width: Annotated[int, Field(ge=2)] = 256
    """Of the hidden layers."""
    depth: Count = 8
    """Hidden layers; the position joins again after the fifth."""
    samples: _Samples = 64
    """Depths on a ray for the coarse network."""
    fine_samples: Whole = 128
    """Further depths for a second network, drawn where the first found something."""

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        self.check_factory("width", "depth")
        return self


class NeuralBody(FieldSection):
    name: Literal["neural_body"]
    voxel_size: Positive = 0.005
    """Of the finest level, in metres."""
    widths: Annotated[list[Count], Field(min_length=2)] = Field(default=[16, 32, 64, 128, 128])
    """Channels of each level; the first is also that of the vertices' codes."""
    layers: list[Whole] | None = None
    """Convolutions within each level; by default 2, 2 and then 3."""
    head_width: Annotated[int, Field(ge=2)] = 256
    """Of the density and colour layers."""
    frame_code: Count = 128
    """Length of each frame's appearance code."""
    samples: _Samples = 64
    """Depths on a ray."""
    view_dependent: bool = True
    """Let colour depend on the direction of view and the place in the world, as light and gloss do."""
    skip_empty: bool = False
    """Take space more than about six voxels from all vertices to be empty, without asking the network."""

    @model_validator(mode="after")
    def _fill_layers(self) -> Self:
        self.layers = self.layers or [2 if level < 2 else 3 for level in range(len(self.widths))]
        if len(self.layers) != len(self.widths):
            raise key_error("layers", f"is {self.layers}; give a number for each of model.widths")
        return self


class Splats(ModelSection):
    name: Literal["splats"]
    budget: Count = 50_000
    """The most Gaussians. Densification grows their number to this."""
    sh_degree: Annotated[int, Field(ge=0, le=3)] = 2
    """Of the spherical harmonics, by which colour depends on the direction of view."""
    start: Literal["auto", "points", "hull", "random"] = "auto"
    """Where the first Gaussians are: at the data's 3D points, in the silhouettes' hull, or along the cameras' rays."""
    densify_every: Count | None = None
    """Steps between rounds of densification: by default 100, or a sixtieth of a shorter run."""
    densify_until: Probability = 0.8
    """The share of the run after which no Gaussian is added or moved onto another."""
    noise: NonNegative = 1.5e5
    """How far faint Gaussians wander at each step, in proportion to their covariance and the means' rate."""
    means_decay: Positive = 0.02
    """The means' rate falls smoothly by this factor over the run, on top of the schedule."""
    dilation: Positive = 0.3
    """Added to the variance of each Gaussian on the screen, in square pixels. Other programs draw with 0.3."""
    antialias: bool = False
    """Lower a Gaussian's opacity by as much as the dilation widens it, for scenes that are seen at other sizes."""
    exposure: bool = False
    """Learn a gain and an offset of each training view's colours, for captures with automatic exposure."""
    random_background: bool = False
    """Train in front of random colours, so that the Gaussians are opaque just where the images are."""
    rasterizer: Literal["auto", "numba", "torch", "gsplat"] = "auto"
    """`auto` is numba on a CPU. On a GPU it is gsplat if that is installed and `train.exact` is off, or else torch."""
    supersampling: Count = 1
    """Outside training, pictures are drawn this many times as wide and high, and reduced."""
    mesh_voxel: Positive | None = None
    """Spacing of an exported mesh's lattice; by default 1/256 of the scene."""

    @property
    def needed_libraries(self) -> list[str]:
        """What a cluster's nodes need for this model alone."""
        return {"torch": [], "gsplat": ["gsplat"]}.get(self.rasterizer, ["numba"])

    @model_validator(mode="after")
    def _check_densification(self) -> Self:
        if not self.densify_until:
            self.refuse_unused("densify_every", because="when model.densify_until is 0")
        return self


# For one view a step, at the default optimizer.lr. They suit runs of a few thousand views.
_SPLAT_RATES = {"means": 1e-3, "scales": 0.025, "rotations": 0.006, "opacities": 0.075, "colours": 0.015}
_SPLAT_RATES |= {"harmonics": 0.0015, "exposures": 5e-4}
_EXPOSURE_DECAY = 0.05
_SPLAT_LOSSES = ("ssim", "opacity", "scale")
# In these, a job written for a field counts rays, or has the grid's rates or weights.
_FIELD_KEYS: tuple[str, ...]
_FIELD_KEYS = ("model.", "optimizer.", "loss.distortion", "data.views_per_micro_batch", "data.warp", "train.precision")
_FIELD_KEYS += ("data.silhouette_share", "data.boundary_band", "data.test_frames", "data.frames")
_FIELD_KEYS += ("train.batch_size", "train.micro_batch_size")


class RenderLossConfig(FactorySection):
    distortion: NonNegative = 0.0
    """Weight of a regulariser that gathers each ray's weight in one place, against floaters in photographs."""
    ssim: Probability = 0.2
    """For splats: the share of 1 - SSIM in the loss. The rest is L1."""
    opacity: NonNegative = 0.001
    """For splats: weight of their mean opacity, which fades those that are not needed."""
    scale: NonNegative = 0.03
    """For splats: weight of their mean size, as a share of the cameras' distance from the scene."""

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        self.check_factory("ssim")
        return self


class RenderingJob(Job):
    default_micro_batch_size = 1024
    inference_keys = ("data.root", "model.chunk", "model.supersampling", "model.mesh_voxel", "model.mesh_density")
    inference_keys += ("model.rasterizer", "data.test_frames")  # type: ignore[assignment]

    data: RenderDataConfig
    model: Annotated[Grid | Nerf | NeuralBody | Splats, Field(discriminator="name")]
    loss: RenderLossConfig = Field(default_factory=RenderLossConfig)

    @classmethod
    def defaults_for(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        model = values.get("model")
        if isinstance(model, dict) and model.get("name") == "splats":
            train = {"steps": 3000, "steps_per_epoch": 500, "batch_size": 1, "micro_batch_size": 1, "precision": "fp32"}
            return {"optimizer": {"name": "adam", "eps": 1e-15}, "schedule": {"name": "constant"}, "train": train}
        name = "nerf" if isinstance(model, dict) and model.get("factory") else "grid"
        is_grid = not isinstance(model, dict) or model.get("name", name) == "grid"
        train = {"steps_per_epoch": 500, "batch_size": 4096, "clip_value": 40.0, "precision": "fp32"}
        if is_grid:
            optimizer = {"name": "adam", "lr": 0.1, "betas": [0.9, 0.99], "eps": 1e-15}
            recipe = {"optimizer": optimizer, "schedule": {"name": "exponential"}, "train": train | {"steps": 3000}}
        else:
            schedule = {"name": "exponential", "unit": "epoch", "every": 1000}
            recipe = {"optimizer": {"name": "adam", "lr": 5e-4}, "schedule": schedule, "train": train | {"epochs": 400}}
        return recipe | {"model": {"name": name}}

    @classmethod
    def preferred_for_new_jobs(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        keys = {key.removeprefix("tune.space.") for key in given} - {"model.supersampling", "model.mesh_voxel"}
        own = {f"model.{key}" for key in Splats.model_fields.keys() - {"name", "init_from"}}
        own |= {f"loss.{key}" for key in _SPLAT_LOSSES}
        is_ours = bool(keys & own) or not any(key.startswith(_FIELD_KEYS) for key in keys)
        return {"model.name": "splats"} if given.get("model.name", "splats" * is_ours) == "splats" else {}

    def rate_factors(self, share_done: float) -> dict[str, float]:
        """The groups of splats need rates that are far apart. `optimizer.lr` moves them all, as does the batch."""
        if not isinstance(self.model, Splats):
            return {}
        usual = math.sqrt(self.train.batch_size) / DEFAULT_LR
        factors = {name: 1.0 if name in self.optimizer.group_lr else usual * lr for name, lr in _SPLAT_RATES.items()}
        # A view's exposure has a gradient once an epoch, and at a constant rate it would never settle.
        decays = {"means": self.model.means_decay, "exposures": _EXPOSURE_DECAY}
        return {name: factor * decays.get(name, 1) ** share_done for name, factor in factors.items()}

    def trained_groups(self) -> tuple[str, ...]:
        if isinstance(self.model, Splats):
            absent = ["harmonics"] * (not self.model.sh_degree) + ["exposures"] * (not self.model.exposure)
            return tuple(name for name in _SPLAT_RATES if name not in absent)
        if isinstance(self.model, Nerf):
            return ("coarse", "fine") if self.model.fine_samples else ("coarse",)
        return ("density", "colour") if isinstance(self.model, Grid) else ("codes", "diffusion", "head")

    @model_validator(mode="after")
    def _check_rendering(self) -> Self:
        self.train.refuse_unused("compile", because="on scenes, whose shapes change at every step", section="train.")
        if not isinstance(self.model, NeuralBody):
            self.data.refuse_unused("test_frames", because="on a model of one moment", section="data.")
        if isinstance(self.model, Splats):
            self._check_splats(self.model)
            return self
        self.loss.refuse_unused(*_SPLAT_LOSSES, because="unless model.name is splats", section="loss.")
        is_body, rays = isinstance(self.model, NeuralBody), self.micro_batch_size
        views = self.data.views_per_micro_batch or (1 if is_body else largest_divisor(rays, 16))
        if rays % views or (is_body and views > 1):
            fix = "Neural Body takes 1" if is_body else f"use a divisor of train.micro_batch_size ({rays})"
            raise key_error("data.views_per_micro_batch", f"is {views}; {fix}")
        self.data.views_per_micro_batch = views
        if is_body:
            self.data.refuse_unused("box", "near", because="on Neural Body, which follows the body", section="data.")
        if isinstance(self.data.warp, list) and (is_body or "auto" in (self.data.box, self.data.near)):
            raise key_error("data.warp", "is a matrix, which needs a still scene, data.box and data.near; use auto")
        return self

    def _check_splats(self, model: Splats) -> None:
        if self.optimizer.lr is None:
            raise key_error("optimizer.lr", f"is missing, and splats scale their own rates by it; set {DEFAULT_LR}")
        if model.noise and isinstance(self.schedule, TorchSchedule):
            problem = f"is {model.noise}, and needs the rate in advance, which a {self.schedule.name} schedule hides"
            raise key_error("model.noise", f"{problem}; set it to 0")
        because = "on splats, which have no rays"
        self.loss.refuse_unused("distortion", because=because, section="loss.")
        self.data.refuse_unused(
            "views_per_micro_batch", "silhouette_share", "boundary_band", because=because, section="data."
        )
        if isinstance(self.data.warp, list):
            raise key_error("data.warp", f"is a matrix, but has no effect {because}; remove it")
        if self.train.precision in ("bf16", "fp16"):
            raise key_error("train.precision", f"is {self.train.precision}, but splats are drawn in fp32; remove it")
        self.train.precision = "fp32"
        if model.rasterizer == "gsplat" and self.train.exact:
            raise key_error("model.rasterizer", "is gsplat, which adds in no fixed order; with train.exact use auto")
