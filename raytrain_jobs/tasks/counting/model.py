"""From images, [B, 3, H, W] in 0..255, to maps by block, [B, 1 + channels, ceil(H / r), ceil(W / r)]."""

from abc import ABC, abstractmethod
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.models import backbones
from raytrain_jobs.tasks.counting.config import Bins, CountingJob, CountLossConfig, CountModelConfig
from raytrain_jobs.tasks.counting.losses import Terms, bin_loss, density_loss, zip_loss
from raytrain_jobs.tasks.counting.points import bin_sums

_WIDEST_FEATURES = 512


class Head(ABC):
    """One of three ways from a block's outputs to its count, with its loss and its starting point.

    `outputs` is [B, channels, h, w]; `density` and `blocks` are [B, 1, h, w].
    """

    channels: int

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        self._config, self._loss, self._bins = config, loss, cast(Bins, config.bins)

    @abstractmethod
    def density(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms: ...

    @abstractmethod
    def first_bias(self, histogram: Tensor) -> Tensor:
        """Outputs that predict the training labels' statistics. Without them, early steps only unlearn a crowd."""

    def _expected_count(self, logits: Tensor) -> Tensor:
        """Over the last bins, as many as there are logits."""
        anchors = torch.tensor(self._config.anchors[-logits.shape[1] :]).to(logits, non_blocking=True)
        return (logits.softmax(dim=1) * anchors.view(1, -1, 1, 1)).sum(dim=1, keepdim=True)

    def _log_frequencies(self, histogram: Tensor) -> Tensor:
        return (bin_sums(histogram, self._bins) + 1).log()


class Regression(Head):
    channels = 1

    def density(self, outputs: Tensor) -> Tensor:
        # Most blocks are empty, so behind ReLU one early step can silence them all for good.
        return F.softplus(outputs)

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        return density_loss(density, blocks, points, self._config.reduction, self._loss)

    def first_bias(self, histogram: Tensor) -> Tensor:
        return ((histogram * torch.arange(len(histogram))).sum() / histogram.sum()).expm1().log().view(1)


class Classification(Head):
    """CLIP-EBC's blockwise classification: a logit for each bin of counts, [B, bins, h, w]."""

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        super().__init__(config, loss)
        self.channels = len(self._bins)

    def density(self, outputs: Tensor) -> Tensor:
        return self._expected_count(outputs)

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        count_term, parts = density_loss(density, blocks, points, self._config.reduction, self._loss)
        parts["ce_loss"] = bin_loss(outputs, blocks, self._bins)
        return parts["ce_loss"] + count_term, parts

    def first_bias(self, histogram: Tensor) -> Tensor:
        return self._log_frequencies(histogram).log_softmax(dim=0)


class ZeroInflatedPoisson(Head):
    """Two outputs for (always empty, Poisson), then one for each bin above zero."""

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        super().__init__(config, loss)
        self.channels = len(self._bins) + 1

    def density(self, outputs: Tensor) -> Tensor:
        return outputs[:, :2].softmax(dim=1)[:, 1:] * self._expected_count(outputs[:, 2:])

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        rate = self._expected_count(outputs[:, 2:])
        return zip_loss(outputs[:, :2], outputs[:, 2:], rate, blocks, self._bins, self._loss)

    def first_bias(self, histogram: Tensor) -> Tensor:
        logs = self._log_frequencies(histogram)
        gate = torch.stack([logs[0], logs[1:].logsumexp(dim=0)])
        return torch.cat([gate.log_softmax(dim=0), logs[1:].log_softmax(dim=0)])


def build_head(config: CountModelConfig, loss: CountLossConfig) -> Head:
    kind = {"regression": Regression, "classification": Classification}.get(str(config.head), ZeroInflatedPoisson)
    return kind(config, loss)


class _OwnBackbone(nn.Module):
    """The user's module, from normalised images to features at any stride."""

    def __init__(self, module: nn.Module, reduction: int, bands: int) -> None:
        super().__init__()
        self.features, self._reduction = module, reduction
        with torch.no_grad():
            self.channels = module.eval()(torch.zeros(1, bands, 64, 64)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return backbones.resize(self.features(images), tuple(side // self._reduction for side in images.shape[-2:]))


class CountingModel(nn.Module):
    """The first channel is the density, whose sum is the count; the others are the head's raw outputs."""

    def __init__(
        self, config: CountModelConfig, head: Head, pretrained: bool, own: nn.Module | None = None, bands: int = 3
    ) -> None:
        super().__init__()
        self._reduction, self._density = config.reduction, head.density
        self.normalise = backbones.Normalise(config.backbone if own is None else None, bands)
        of_timm = partial(backbones.Backbone, config.backbone, pretrained, config.reduction, max(16, config.reduction))
        self.body = of_timm(config.stages, bands) if own is None else _OwnBackbone(own, config.reduction, bands)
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
        features = self.head(self.body(backbones.pad_to_multiple(self.normalise(images), self._reduction)))
        # A count is the sum of thousands of small values, which half precision would bias.
        with torch.autocast(features.device.type, enabled=False):
            outputs = self.cls(features.float()).contiguous()
            return torch.cat([self._density(outputs), outputs], dim=1)


def build_model(job: CountingJob, head: Head, pretrained: bool) -> nn.Module:
    own = backbones.own_module(job) if job.model.factory else None
    model = CountingModel(job.model, head, pretrained, own, job.data.input_channels)
    return backbones.prepare_for_training(model, model.body, job.model)
