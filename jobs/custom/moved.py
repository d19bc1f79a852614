"""plain_script.py as a task."""

import torch
import torch.nn.functional as F
from plain_script import network, photos, rarity, scores

from raytrain_jobs import extend


class Photos(extend.DatasetTask):
    headline = extend.Headline("auroc", higher_is_better=True)

    def dataset(self, split):
        return photos(self.root / split)

    def sample_weights(self, dataset):
        return rarity(dataset)

    def build_model(self, first_start):
        return network(self.job.model.options["classes"])

    def step(self, model, batch):
        images, labels = batch
        logits = model(images)
        return extend.StepResult(logits.softmax(dim=1), F.cross_entropy(logits, labels))

    def build_metrics(self):
        return scores(self.job.model.options["classes"])


def optimizer(job, groups):
    return torch.optim.RMSprop(groups, momentum=0.9)


def scheduler(job, optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=job.optimizer.lr, total_steps=job.train.steps)
