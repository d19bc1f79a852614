"""What a job needs installed on a cluster's nodes, and what a node lacks of that."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import explained

_DISTRIBUTION = "raytrain-jobs"
_SAME_MODULE = {
    "opencv-python-headless": ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    "mlflow-skinny": ("mlflow",),
    "pillow": ("pillow-simd",),
}
_OF_RAYS_EXTRAS = ("pandas", "fsspec")  # an install does not record its extras
_ON_REQUEST = {"av", "numba"}  # so that a cluster without them still runs the jobs that it always did


@dataclass(frozen=True)
class Installed:
    """On one node."""

    python: str
    versions: dict[str, str]
    modules: list[str]


@dataclass(frozen=True)
class Needs:
    python: SpecifierSet
    requirements: list[Requirement]
    modules: list[str]
    """What the user's own code imports. Which distribution has them, and in what version, is not ours to know."""

    @classmethod
    def of(cls, job: Job | None, searches: bool = False, modules: Sequence[str] = ()) -> "Needs":
        extras = {"", *(job.run.trackers if job else ()), *([job.tune.search] if job and searches else ())}
        with explained(
            metadata.PackageNotFoundError, "This package is not installed", "run `pip install .` in its clone"
        ):
            package = metadata.distribution(_DISTRIBUTION)
        listed = [Requirement(line) for line in (*(package.requires or ()), *_OF_RAYS_EXTRAS)]
        needed = [one for one in listed if not one.marker or any(one.marker.evaluate({"extra": e}) for e in extras)]
        asked = {*map(canonicalize_name, getattr(job.model, "needed_libraries", ()) if job else ())}
        asked |= {canonicalize_name("rasterio")} if job and getattr(job.data, "tile", None) else set()
        needed = [one for one in needed if one.name not in _ON_REQUEST]
        needed += {one.name: one for one in listed if canonicalize_name(one.name) in asked}.values()
        return cls(SpecifierSet(package.metadata["Requires-Python"]), needed, sorted(modules))

    @property
    def distributions(self) -> list[str]:
        return [name for requirement in self.requirements for name in _names(requirement)]

    def lacking(self, node: Installed) -> tuple[list[str], list[str]]:
        """The problems in words, and the requirements to give to pip."""
        problems, wanted = [], []
        if not _satisfies(node.python, self.python):
            problems.append(f"Python is {node.python}, and the job needs {self.python}")
        for requirement in self.requirements:
            found = [node.versions[name] for name in _names(requirement) if name in node.versions]
            if not any(_satisfies(version, requirement.specifier) for version in found):
                is_old = f"is {found[0]}, and the job needs {requirement.specifier}" if found else "is missing"
                problems.append(f"{requirement.name} {is_old}")
                extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
                wanted.append(f"{requirement.name}{extras}{requirement.specifier}")
        for module in (module for module in self.modules if module not in node.modules):
            problems.append(f"{module}, which your code imports, is missing")
            wanted.append(metadata.packages_distributions().get(module, [module])[0])
        return problems, wanted


def install_command(requirements: Sequence[str]) -> str:
    return shlex.join(["pip", "install", *dict.fromkeys(requirements)])


def _names(requirement: Requirement) -> tuple[str, ...]:
    name = canonicalize_name(requirement.name)
    return (name, *_SAME_MODULE.get(name, ()))


def _satisfies(version: str, wanted: SpecifierSet) -> bool:
    """A vendor's build, such as torch 2.9.0a0+git, counts as its release."""
    try:
        return Version(version).base_version in wanted
    except InvalidVersion:
        return True
