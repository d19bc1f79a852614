"""All that a task of your own needs: see docs/extending.md."""

from raytrain_jobs.config.job import DataSection, Job, ModelSection
from raytrain_jobs.config.section import Section
from raytrain_jobs.engine.task import Headline, Samples, StepResult, Summary, Task
from raytrain_jobs.tasks import train_loop_per_worker
from raytrain_jobs.vision.images import find_images, read_image
from raytrain_jobs.vision.task import ImageTask

__all__ = [
    "DataSection",
    "Headline",
    "ImageTask",
    "Job",
    "ModelSection",
    "Samples",
    "Section",
    "StepResult",
    "Summary",
    "Task",
    "find_images",
    "read_image",
    "train_loop_per_worker",
]
