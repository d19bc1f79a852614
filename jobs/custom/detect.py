"""torchvision's Faster R-CNN as a task of your own. The data is in Pascal VOC's layout, as BCCD is."""

import timm
import torch
from defusedxml import ElementTree
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.utils import draw_bounding_boxes

from raytrain_jobs import extend


class Data(extend.DataSection):
    classes: list[str]


class Model(extend.ModelSection):
    backbone: str = "resnet18"
    pretrained: bool = True
    size: int = 240
    """Images are resized to this shorter side."""
    anchors: list[int] = [20, 50, 100]  # noqa: RUF012 (pydantic copies it)
    """Their sides, after resizing."""
    proposals: int = 64
    """How many of an image's proposals train the box head; twice as many are scored."""


class DetectJob(extend.Job):
    data: Data
    model: Model = Model()


class VocBoxes(torch.utils.data.Dataset):
    def __init__(self, root, split, classes):
        self.root, self.classes, self.flips = root, classes, split == "train"
        self.names = (root / f"ImageSets/Main/{split}.txt").read_text("utf-8-sig").split()

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image = extend.read_image(self.root / f"JPEGImages/{self.names[index]}.jpg") / 255
        objects = ElementTree.fromstring((self.root / f"Annotations/{self.names[index]}.xml").read_bytes())
        objects = objects.findall("object")
        sides = [
            [float(one.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")] for one in objects
        ]
        # VOC counts pixels from 1 and includes the last, so a box of one pixel has xmin = xmax.
        boxes = torch.tensor(sides).view(-1, 4) - torch.tensor([1, 1, 0, 0])
        labels = torch.tensor([1 + self.classes.index(one.findtext("name")) for one in objects], dtype=torch.int64)
        if self.flips and torch.rand(()) < 0.5:
            image, boxes[:, [0, 2]] = image.flip(-1), image.shape[-1] - boxes[:, [2, 0]]
        return image, {"boxes": boxes, "labels": labels}


class Features(nn.Module):
    """A timm backbone's map at a sixteenth of the image's size."""

    out_channels = 64

    def __init__(self, name, pretrained):
        super().__init__()
        self.body = timm.create_model(name, pretrained, features_only=True, out_indices=[3])
        self.neck = nn.Conv2d(self.body.feature_info.channels()[0], self.out_channels, 1)

    def forward(self, images):
        return self.neck(self.body(images)[0])


class Detect(extend.DatasetTask):
    job_type = DetectJob
    headline = extend.Headline("map", higher_is_better=True)
    ragged = True

    def dataset(self, split):
        return VocBoxes(self.root, split, self.job.data.classes)

    def build_model(self, first_start):
        config = self.job.model
        return FasterRCNN(
            Features(config.backbone, config.pretrained and first_start),
            min_size=config.size,
            rpn_anchor_generator=AnchorGenerator([tuple(config.anchors)], [(1.0,)]),
            rpn_post_nms_top_n_test=2 * config.proposals,
            box_roi_pool=MultiScaleRoIAlign(["0"], 5, 2),
            box_head=TwoMLPHead(Features.out_channels * 5 * 5, 256),
            box_predictor=FastRCNNPredictor(256, 1 + len(self.job.data.classes)),
            box_batch_size_per_image=config.proposals,
        )

    def step(self, model, batch):
        losses = model(*batch)
        return extend.StepResult(None, sum(losses.values()), losses)

    def evaluate(self, model, batch):
        return extend.StepResult(model(batch[0]), loss=None)  # outside training, the model gives no losses

    def build_metrics(self):
        return {"map": MeanAveragePrecision()}

    def preview(self, output, batch):
        image, (found,) = (255 * batch[0][0]).round().byte().cpu(), output
        sure = found["scores"] > 0.5
        names = [self.job.data.classes[label - 1] for label in found["labels"][sure]]
        return draw_bounding_boxes(image, found["boxes"][sure].cpu(), names, "black") if names else image
