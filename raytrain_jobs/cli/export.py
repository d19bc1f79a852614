import raytrain_jobs
from raytrain_jobs.cli.output import Json, describe_files, run_and_print


def export(run: str, /, *overrides: str, format: str, out: str, weights: str = "best", json: Json = False) -> None:
    """Write a run's model in a form that other programs read.

    Args:
        run: The run folder.
        overrides: How it is exported, as key=value: model.mesh_voxel=0.01.
        format: mesh, for a rendering run.
        out: A .ply file, or a folder for a mesh of each frame.
        weights: best or last.
    """
    run_and_print(
        lambda: raytrain_jobs.export(run, *overrides, format=format, out=out, weights=weights), describe_files, json
    )
