import raytrain_jobs
from raytrain_jobs.cli.output import Json, describe_files, run_and_print


def export(
    run: str,
    /,
    *overrides: str,
    format: str,
    out: str,
    weights: str = "best",
    refuse_code: bool = False,
    json: Json = False,
) -> None:
    """Write a run's model in a form that other programs read.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: How it is exported, as key=value: model.mesh_voxel=0.01.
        format: onnx for segmentation and counting, or mesh for rendering.
        out: A file such as .onnx, .ply, .obj or .glb, or a folder; a person gets a mesh of each frame there.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    run_and_print(
        lambda: raytrain_jobs.export(run, *overrides, format=format, out=out, weights=weights, refuse_code=refuse_code),
        describe_files,
        json,
    )
