"""What `init` suggests for a scene or a person, on this machine."""

import torch

from raytrain_jobs.engine.task import Suggestions
from raytrain_jobs.tasks.rendering.config import NeuralBody, RenderingJob, Splats
from raytrain_jobs.tasks.rendering.views import SceneLayout, View


def suggest(job: RenderingJob, layout: SceneLayout, views: list[View]) -> Suggestions:
    has_gpu, lens = torch.cuda.is_available(), views[0].camera.lens
    frames = len({view.pose.frame for view in views if view.pose})
    scale = 1.0
    while scale * max(lens.width, lens.height) > (1024 if has_gpu else 512):
        scale /= 2
    common: Suggestions = {"data.format": (layout.format, ""), "data.scale": (scale, "resizes images and intrinsics")}
    if frames <= 1 and isinstance(job.model, Splats):
        return common | _for_splats(job, layout, has_gpu)
    if not frames or (frames == 1 and not isinstance(job.model, NeuralBody)):
        return common | {
            "model.name": ("grid", "or nerf"),
            "loss.distortion": (0.0 if layout.background == "white" else 0.01, "against floaters in photographs"),
            "train.steps": (3000, ""),
            "train.batch_size": (4096, "rays, over all workers"),
        }
    scored = frames // 7 if layout.format == "people_snapshot" else frames  # one camera holds out the last eighth
    common |= {"data.val_frame_step": (max(1, scored // 4), ""), "model.name": ("neural_body", "")}
    if has_gpu:
        return common | {"train.epochs": (400, "of 500 steps")}
    return common | {
        "model.voxel_size": (0.01, "a size for CPUs; jobs/rendering/zju-mocap.yaml has the full one"),
        "model.widths": ([16, 16, 32, 32], ""),
        "model.layers": ([0, 1, 1, 1], ""),
        "model.head_width": (64, ""),
        "model.skip_empty": (True, ""),
        "optimizer.lr": (0.005, ""),
        "schedule.name": ("cosine", ""),
        "train.steps": (3000, ""),
        "train.batch_size": (1536, "rays, over all workers"),
    }


def _for_splats(job: RenderingJob, layout: SceneLayout, has_gpu: bool) -> Suggestions:
    # As many micro-batches as the grid has, so that the same numbers of workers can train it.
    views, is_rendered = max(4, job.run.worker_range[1]), layout.background == "white"
    recipe: Suggestions = {
        "model.name": ("splats", "or grid, or nerf"),
        "model.budget": (500_000 if has_gpu else 50_000, "the most Gaussians"),
        "model.sh_degree": (3 if has_gpu else 2 if is_rendered else 1, "of the spherical harmonics"),
        "train.steps": (7500 if has_gpu else 1000, ""),
    }
    if not is_rendered:
        recipe["model.exposure"] = (True, "for a camera that sets its own exposure")
        recipe["model.random_background"] = (True, "keeps dark surfaces from turning transparent")
    if has_gpu:
        recipe["optimizer.lr"] = (0.0003, "scales the rates of all groups; long runs want lower ones")
    if job.train.batch_size == 1:
        recipe["train.batch_size"] = (views, "views, over all workers")
    return recipe
