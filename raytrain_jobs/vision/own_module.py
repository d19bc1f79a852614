"""`model.factory`"""

from torch import nn

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError


def own_module(job: Job) -> nn.Module:
    module = job.call_factory("model.factory")
    if not isinstance(module, nn.Module):
        raise InputError(f"model.factory returned a {type(module).__name__}; return a torch.nn.Module.")
    return module
