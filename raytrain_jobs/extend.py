"""All that a task or a data format of your own needs: see docs/extending.md."""

from raytrain_jobs.config.job import DataSection, Job, ModelSection
from raytrain_jobs.config.section import Section
from raytrain_jobs.data.images import read_image
from raytrain_jobs.data.listing import find_images
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.engine.own_callbacks import Callback
from raytrain_jobs.engine.task import Headline, Samples, StepResult, Summary, UsesTorchmetrics
from raytrain_jobs.tasks import train_loop_per_worker
from raytrain_jobs.tasks.common.from_dataset import DatasetTask
from raytrain_jobs.tasks.common.one_class import ImageTask, Task

__all__ = ["DataSection", "Job", "ModelSection", "Section"]  # a job's schema
__all__ += ["Headline", "ImageTask", "Samples", "StepResult", "Summary", "Task", "train_loop_per_worker"]  # a task
__all__ += ["Callback", "DatasetTask", "UsesTorchmetrics"]  # training logic
__all__ += ["data_format", "find_images", "read_image"]  # reading data
