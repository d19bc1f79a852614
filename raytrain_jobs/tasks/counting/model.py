"""From images, [B, 3, H, W] in 0..255, to maps by block, [B, 1 + channels, ceil(H / r), ceil(W / r)]."""

import torch
from torch import Tensor, nn

from raytrain_jobs.tasks.counting.config import CountingJob, Model
from raytrain_jobs.tasks.counting.heads import Head
from raytrain_jobs.vision.backbones import Backbone, Normalise, pad_to_multiple, resize
from raytrain_jobs.vision.norm import prepare_for_training
from raytrain_jobs.vision.own_module import own_module

_WIDEST_FEATURES = 512


class _OwnBackbone(nn.Module):
    """The user's module, from normalised images to features at any stride."""

    def __init__(self, module: nn.Module, reduction: int) -> None:
        super().__init__()
        self.features, self._reduction = module, reduction
        with torch.no_grad():
            self.channels = module.eval()(torch.zeros(1, 3, 64, 64)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return resize(self.features(images), tuple(side // self._reduction for side in images.shape[-2:]))


class Counter(nn.Module):
    """The first channel is the density, whose sum is the count; the others are the head's raw outputs."""

    def __init__(self, config: Model, head: Head, pretrained: bool, own: nn.Module | None = None) -> None:
        super().__init__()
        self._reduction, self._density = config.reduction, head.density
        self.normalise = Normalise(config.backbone if own is None else None)
        self.body = (
            Backbone(config.backbone, pretrained, config.reduction, max(16, config.reduction), config.stages)
            if own is None
            else _OwnBackbone(own, config.reduction)
        )
        self.head, width = nn.Sequential(), self.body.channels
        layers = [(outputs, 3) for outputs in config.decoder or []]
        if (layers[-1][0] if layers else width) > _WIDEST_FEATURES and config.head != "regression":
            layers.append((_WIDEST_FEATURES, 1))
        for outputs, kernel in layers:
            convolution, width = nn.Conv2d(width, outputs, kernel, padding=kernel // 2), outputs
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(convolution.get_parameter("bias"))
            self.head.extend([convolution, nn.ReLU(inplace=True)])
        self.cls = nn.Conv2d(width, head.channels, 1)
        nn.init.normal_(self.cls.weight, std=1e-3)  # small, so that the first bias decides

    def forward(self, images: Tensor) -> Tensor:
        features = self.head(self.body(pad_to_multiple(self.normalise(images), self._reduction)))
        # A count is the sum of thousands of small values, which half precision would bias.
        with torch.autocast(features.device.type, enabled=False):
            outputs = self.cls(features.float()).contiguous()
            return torch.cat([self._density(outputs), outputs], dim=1)


def build_model(job: CountingJob, head: Head, pretrained: bool) -> nn.Module:
    model = Counter(job.model, head, pretrained, own_module(job) if job.model.factory else None)
    return prepare_for_training(model, model.body, job.model)
