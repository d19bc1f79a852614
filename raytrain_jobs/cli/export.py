import raytrain_jobs
from raytrain_jobs.cli.output import Json, describe_files, run_and_print


def export(run: str, /, *overrides: str, format: str, out: str, weights: str = "best", json: Json = False) -> None:
    """Write a run's model in a form that other programs read.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: How it is exported, as key=value: model.mesh_voxel=0.01.
        format: onnx for segmentation and counting, or mesh for rendering.
        out: A .onnx or .ply file, or a folder; a person gets a mesh of each frame there.
        weights: best or last.
    """
    run_and_print(
        lambda: raytrain_jobs.export(run, *overrides, format=format, out=out, weights=weights), describe_files, json
    )
