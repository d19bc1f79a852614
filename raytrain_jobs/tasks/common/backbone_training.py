"""What segmentation's and counting's training share: a model on a timm backbone."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn

from raytrain_jobs.engine.task import Batch, ScoresInBatches, StepResult, TaskTraining
from raytrain_jobs.models.backbones import check_backbone
from raytrain_jobs.models.blocks import ParametersByBlock
from raytrain_jobs.tasks.common.labelled_images import ImageJobT, LabelledImageData


class BackboneTraining(TaskTraining[ImageJobT], ScoresInBatches):
    """Its model has the parts `body`, `head` and `cls`, and normalises images itself."""

    class_keys: ClassVar[tuple[str, ...]]
    """The job keys that say what the last layer's outputs mean."""

    def __init__(self, job: ImageJobT, data: LabelledImageData) -> None:
        super().__init__(job, data)
        check_backbone(job.model)

    @abstractmethod
    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        """The model's outputs for whole images, [B, C, H, W]."""

    @abstractmethod
    def scored(self, outputs: Tensor, batch: Batch) -> StepResult:
        """The losses of a batch's outputs."""

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self.scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self.scored(self.infer(model, batch["image"]), batch)

    @property
    def most_scored_pixels(self) -> float:
        """In one forward pass. Without gradients, twice a training micro-batch takes about as much memory."""
        return 2 * self.job.micro_batch_size * self.job.data.augment.crop**2  # type: ignore[attr-defined]

    def evaluate_together(self, model: nn.Module, batches: list[Batch]) -> list[StepResult]:
        """Only images of one size go together, since padding would change their scores."""
        by_size, results = defaultdict(list), dict[int, StepResult]()
        for place, batch in enumerate(batches):
            by_size[batch["image"].shape[-2:]].append(place)
        for (height, width), places in by_size.items():
            count = max(1, int(self.most_scored_pixels // (height * width)))
            for together in (places[start : start + count] for start in range(0, len(places), count)):
                outputs = self.infer(model, torch.cat([batches[place]["image"] for place in together])).split(1)
                results |= {place: self.scored(outputs[row], batches[place]) for row, place in enumerate(together)}
                del outputs  # a large image's logits must go before the next one's come
        return [results[place] for place in range(len(batches))]

    def wants_pretrained(self, first_start: bool) -> bool:
        return first_start and self.job.model.pretrained and not self.job.model.init_from

    def parameter_groups(self, model: nn.Module) -> dict[str, Iterable[nn.Parameter]]:
        groups = {name: getattr(model, name, model).parameters() for name in self.job.trained_groups()}
        return groups | (
            {"body": ParametersByBlock(model.get_submodule("body"))} if self.job.optimizer.layer_decay else {}
        )

    def transferable(self, model: nn.Module, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        dropped = ("cls.", "normalise.") if changed & set(self.class_keys) else ("normalise.",)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
