"""DINOv2 from Meta's files on Hugging Face, which name their tensors as transformers does."""

import re

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor

from raytrain_jobs.config.image_job import DINOV2

_WEIGHTS_FILE = "model.safetensors"
_TO_TIMM = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def timm_name(backbone: str) -> str:
    """The timm model that has this backbone's layers and input statistics."""
    return DINOV2.get(backbone, backbone)


def download(repository: str) -> dict[str, Tensor]:
    """By timm's names. A cached file is used without asking the hub."""
    cached = try_to_load_from_cache(repository, _WEIGHTS_FILE)
    return with_timm_names(load_file(cached if isinstance(cached, str) else hf_hub_download(repository, _WEIGHTS_FILE)))


def with_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of any other model stay as they are."""
    if "embeddings.mask_token" not in tensors:
        return tensors
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _TO_TIMM.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    del renamed["embeddings.mask_token"]  # only pre-training uses it
    for query in [name for name in renamed if ".attention.attention.query." in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return renamed
