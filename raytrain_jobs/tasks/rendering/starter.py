"""The recipe that `init` writes for a data set."""

import torch

from raytrain_jobs.engine.task import Suggestions
from raytrain_jobs.tasks.rendering.records import Layout, View


def suggest(layout: Layout, views: list[View]) -> Suggestions:
    has_gpu, lens = torch.cuda.is_available(), views[0].camera.lens
    frames = len({view.pose.frame for view in views if view.pose})
    scale = 1.0
    while scale * max(lens.width, lens.height) > (1024 if has_gpu else 512):
        scale /= 2
    common: Suggestions = {"data.format": (layout.format, ""), "data.scale": (scale, "resizes images and intrinsics")}
    if not frames:
        return common | {
            "model.name": ("grid", "or nerf"),
            "loss.distortion": (0.0 if layout.background == "white" else 0.01, "against floaters in photographs"),
            "train.steps": (3000, ""),
            "train.batch_size": (4096, "rays, over all workers"),
        }
    common |= {"data.val_frame_step": (max(1, frames // 4), ""), "model.name": ("neural_body", "")}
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
