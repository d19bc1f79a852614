"""The data of a splat job, where a training sample is a whole view."""

import logging
from typing import cast

from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.task import Batch, Samples
from raytrain_jobs.tasks.rendering.config import RenderingJob, Splats
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.pixels import load_picture
from raytrain_jobs.tasks.rendering.splats.start import choose_start

log = logging.getLogger(__name__)

_MOST_USUAL_BATCH = 64


class SplatData(RenderingData):
    """A training batch has `views`, each with `colours`, uint8 [H * W, 3], and perhaps `usable` and `alpha`."""

    def resolved_job(self) -> RenderingJob:
        job, views = super().resolved_job(), len(self.records("train"))
        if job.train.batch_size > _MOST_USUAL_BATCH:
            problem = f"train.batch_size is {job.train.batch_size}, which for splats counts whole views, of {views}"
            log.warning("%s. If it is meant in rays, start from `init` with model.name=grid.", problem)
        config = cast(Splats, job.model)
        end = config.densify_until * Plan(job, views, job.micro_batch_size).total_steps
        if config.densify_every and config.densify_every >= end:  # not refused, since a drill shortens the run
            problem = f"model.densify_every is {config.densify_every}, but densification ends at step {end:.0f}"
            log.warning("%s, so there is none; lower it.", problem)
        return job.with_values({"model.start": choose_start(job, self.layout)})

    @property
    def samples_per_micro_batch(self) -> int:
        return self.job.micro_batch_size

    def training_samples(self) -> Samples:
        views, with_alpha = self.records("train"), getattr(self.job.model, "random_background", False)
        pictures = SampleCache(lambda n: load_picture(views[n], self.job.data, with_alpha), self.job.run.cache_mb)

        def load(index: int) -> Batch:
            picture = pictures(index)
            # A person is scored inside a box, but the background around that must be learned too.
            is_masked = picture.pools[-1] is not None and views[index].pose is None
            maps = {"colours": picture.colours, "usable": picture.scored if is_masked else None, "alpha": picture.alpha}
            return maps | {"meta": {"camera": picture.camera, "index": index, "view": views[index].name}}

        return Samples([view.name for view in views], load, cache=pictures)

    def collate(self, samples: list[Batch]) -> Batch:
        """Views may differ in size."""
        return super().collate(samples) if "scored" in samples[0] else {"views": samples}
