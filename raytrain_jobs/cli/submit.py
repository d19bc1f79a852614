from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.config.yaml import dump_yaml
from raytrain_jobs.console.tables import printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.submit import SubmitResult


def submit(
    job: str,
    /,
    *overrides: str,
    address: str | None = None,
    runtime_env: str | None = None,
    tune: bool = False,
    detach: bool = False,
    dry_run: bool = False,
    fresh: bool = False,
    take_over: bool = False,
    json: Json = False,
) -> None:
    """Run a job on a Ray cluster, and follow its log. Submitting it again continues the run.

    Args:
        job: The job file.
        overrides: Changes to the job, as key=value: run.storage=s3://bucket/runs.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.
        runtime_env: A YAML file of additions to Ray's runtime environment, such as pip packages.
        tune: Search the job's tune section instead of training it.
        detach: Return once the job is submitted.
        dry_run: Only show what would be sent.
        fresh: Set an existing run of this name aside, and start again.
        take_over: On object storage, take the run from a driver that is still alive.
    """
    switches = {"tune": tune, "detach": detach, "dry_run": dry_run, "fresh": fresh, "take_over": take_over}
    run_and_print(
        lambda: raytrain_jobs.submit(job, *overrides, address=address, runtime_env=runtime_env, **switches),
        _describe,
        json,
    )


def _describe(console: Console, result: "SubmitResult") -> None:
    if result.status == "DRY_RUN":
        own = [name for name in result.files if not name.startswith("raytrain_jobs/")]
        files = [f"raytrain_jobs/ ({len(result.files) - len(own)} files)", *own]
        sent = {
            "address": result.address,
            "entrypoint": result.entrypoint,
            "runtime_env": result.runtime_env,
            "files": files,
        }
        console.print(printable(dump_yaml(sent | {"job.yaml": result.job})), end="")
    if result.status == "SUBMITTED":
        console.print(printable("\n".join(result.commands.values())))
    console.print(printable(f"Run folder: {result.run}"))
