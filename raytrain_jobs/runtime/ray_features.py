"""What older versions of Ray lack. It needs no Ray, so it also serves for a cluster that runs another version."""

import logging

from packaging.version import Version

from raytrain_jobs.config.job import RunSection
from raytrain_jobs.errors import InputError

log = logging.getLogger(__name__)

ELASTIC_WORKERS = (2, 55)
PREEMPTION_NOTICES = (2, 58)
FORKED_WORKERS = (2, 61)
"""With Ray 2.53 the forks never register, and the versions between are untested."""


def has(feature: tuple[int, int], ray_version: str) -> bool:
    return Version(ray_version).release >= feature


def require_features(settings: RunSection, ray_version: str) -> None:
    least, most = settings.worker_range
    if least != most and not has(ELASTIC_WORKERS, ray_version):
        raise InputError(
            f"run.workers is {settings.workers}, but elastic workers need Ray {_name(ELASTIC_WORKERS)} and the cluster "
            f"runs {ray_version}; upgrade it, or set run.workers to one number or to auto."
        )


def warn_without_preemption_notices(ray_version: str) -> None:
    if not has(PREEMPTION_NOTICES, ray_version):
        log.warning(
            "Preemption notices need Ray %s and the cluster runs %s. A lost spot node costs the steps since the last "
            "checkpoint (run.checkpoint_every), and one of run.retries.",
            *(_name(PREEMPTION_NOTICES), ray_version),
        )


def _name(feature: tuple[int, int]) -> str:
    return ".".join(map(str, feature))
