"""Image classification as a task of your own. The data is train/CLASS/*.jpg and val/CLASS/*.jpg."""

import timm
import torch.nn.functional as F
from torchvision.transforms import v2

from raytrain_jobs import InputError, extend


class Data(extend.DataSection):
    size: int = 224
    classes: list[str] | None = None


class Model(extend.ModelSection):
    backbone: str = "resnet18"
    pretrained: bool = True


class ClassifyJob(extend.Job):
    data: Data
    model: Model = Model()


class Classify(extend.ImageTask):
    job_type = ClassifyJob
    headline = extend.Headline("accuracy", higher_is_better=True)

    def resolve(self) -> None:
        found = {path.parent.name for path in extend.find_images(self.root / "train")}
        self.job.data.classes = self.job.data.classes or sorted(found)

    def prepare(self, image):
        return v2.functional.resize(image, [self.job.data.size] * 2) / 127.5 - 1

    def scoring_samples(self, split, augment=lambda image: image) -> extend.Samples:
        paths, classes = extend.find_images(self.root / split), self.job.data.classes
        if not paths or any(path.parent.name not in classes for path in paths):
            raise InputError(f"{self.root / split} needs images, in folders named for the classes {classes}.")

        def load(index):
            image = augment(extend.read_image(paths[index]))
            return {"x": self.prepare(image), "label": classes.index(paths[index].parent.name)}

        return extend.Samples([f"{path.parent.name}/{path.name}" for path in paths], load)

    def training_samples(self) -> extend.Samples:
        return self.scoring_samples("train", v2.RandomHorizontalFlip())

    def build_model(self, first_start):
        model, classes = self.job.model, self.job.data.classes
        return timm.create_model(model.backbone, model.pretrained and first_start, num_classes=len(classes))

    def step(self, model, batch) -> extend.StepResult:
        logits = model(batch["x"])
        return extend.StepResult(logits, F.cross_entropy(logits, batch["label"]))

    def tally(self, logits, batch):
        is_right = logits.argmax(dim=1) == batch["label"]
        return {"right": is_right.sum(), "wrong": (~is_right).sum()}

    def summarise(self, totals) -> extend.Summary:
        return extend.Summary({"accuracy": float(totals["right"] / (totals["right"] + totals["wrong"]))})

    def predict_image(self, model, image):
        return {"class": self.job.data.classes[model(self.prepare(image)[None]).argmax()]}
