"""Fields train on rays, and splats on whole views, so each has its own data and training."""

from raytrain_jobs.tasks.rendering.config import RenderingJob, Splats
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.splats.data import SplatData
from raytrain_jobs.tasks.rendering.splats.training import SplatTraining
from raytrain_jobs.tasks.rendering.training import RenderingTraining, ViewTraining


def data_for(job: RenderingJob) -> RenderingData:
    return (SplatData if isinstance(job.model, Splats) else RenderingData)(job)


def training_for(job: RenderingJob, data: RenderingData) -> ViewTraining:
    return (SplatTraining if isinstance(job.model, Splats) else RenderingTraining)(job, data)
