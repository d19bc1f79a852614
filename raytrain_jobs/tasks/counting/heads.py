"""The three ways from a block's outputs to its count, each with its loss and its starting point."""

from abc import ABC, abstractmethod
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.tasks.counting.blocks import bin_sums
from raytrain_jobs.tasks.counting.config import Bins, Loss, Model
from raytrain_jobs.tasks.counting.losses import Terms, bin_loss, density_loss, zip_loss


class Head(ABC):
    """`outputs` is [B, channels, h, w]; `density` and `blocks` are [B, 1, h, w]."""

    channels: int

    def __init__(self, config: Model, loss: Loss) -> None:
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
    def __init__(self, config: Model, loss: Loss) -> None:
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

    def __init__(self, config: Model, loss: Loss) -> None:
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


def build_head(config: Model, loss: Loss) -> Head:
    kinds: dict[str | None, type[Head]] = {
        "regression": Regression,
        "classification": Classification,
        "zip": ZeroInflatedPoisson,
    }
    return kinds[config.head](config, loss)
