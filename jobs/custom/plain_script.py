"""An ordinary PyTorch script, which docs/moving-a-script.md turns into a job: python plain_script.py path/to/photos

The data is train/CLASS/*.jpg and val/CLASS/*.jpg.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import AUROC, Accuracy, MetricCollection
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


def photos(folder):
    return ImageFolder(folder, v2.Compose([v2.ToImage(), v2.Resize((32, 32)), v2.ToDtype(torch.float32, scale=True)]))


def network(classes):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, stride=2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(3, 16), *block(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def rarity(dataset):
    targets = torch.tensor(dataset.targets)
    return 1 / targets.bincount()[targets]


def scores(classes):
    kind = {"task": "multiclass", "num_classes": classes}
    return MetricCollection({"accuracy": Accuracy(**kind), "auroc": AUROC(**kind)})


def fit(model, loader, val, epochs=10):
    optimizer = torch.optim.RMSprop(model.parameters(), momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.002, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
        model.eval()
        metrics = scores(len(val.classes))
        with torch.no_grad():
            for images, labels in DataLoader(val, batch_size=8):
                metrics.update(model(images).softmax(dim=1), labels)
        print(epoch, results := {name: float(value) for name, value in metrics.compute().items()})
    return results


if __name__ == "__main__":
    train, val = (photos(Path(sys.argv[1], split)) for split in ("train", "val"))
    sampler = WeightedRandomSampler(rarity(train), len(train))
    fit(network(len(train.classes)), DataLoader(train, batch_size=8, sampler=sampler, drop_last=True), val)
