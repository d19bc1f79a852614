"""A backbone's parameters by depth, for partial freezing and layer-wise rate decay."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from raytrain_jobs.errors import InputError

_LISTS = (nn.Sequential, nn.ModuleList)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists that have layers of their own: transformer blocks, or residual blocks."""
    for child in module.children():
        is_block = isinstance(module, _LISTS) and not isinstance(child, _LISTS) and any(True for _ in child.children())
        yield from [child] if is_block else _blocks(child)


def _unused(body: nn.Module) -> set[nn.Parameter]:
    """timm keeps the stages of an EfficientNet or MobileNet that come after the last one asked for."""
    from timm.models import EfficientNetFeatures, MobileNetV3Features  # it takes seconds, and many jobs need no timm

    features: Any = getattr(body, "features", None)
    if not isinstance(features, EfficientNetFeatures | MobileNetV3Features):
        return set()
    last = features.feature_info.get("stage")[-1]  # counted from 1, after the stem
    return set(features.blocks[last:].parameters())


def _by_depth(body: nn.Module, key: str) -> list[list[nn.Parameter]]:
    """The stem or embeddings, and then each block, for the job key `key`.

    A layer between blocks goes with the next one, and the final norm with the last.
    """
    unused = _unused(body)
    blocks = [own for block in _blocks(body) if (own := [one for one in block.parameters() if one not in unused])]
    if not blocks:
        raise InputError(f"{key} is set, but model.backbone is not made of blocks; remove it, or use a ViT or ResNet.")
    depth_of = {parameter: depth for depth, own in enumerate(blocks, 1) for parameter in own}
    groups: list[list[nn.Parameter]] = [[] for _ in range(len(blocks) + 1)]
    following = 0
    for parameter in body.parameters():
        groups[0 if parameter in unused else depth_of.get(parameter, following)].append(parameter)
        if parameter in depth_of:
            following = min(depth_of[parameter] + 1, len(blocks))
    return groups


class ParametersByBlock:
    """A parameter group for `optimizer.layer_decay`. The stem or embeddings learn as the first block does."""

    def __init__(self, body: nn.Module) -> None:
        stem, first, *later = _by_depth(body, "optimizer.layer_decay")
        self.blocks = [stem + first, *later]

    def __iter__(self) -> Iterator[nn.Parameter]:
        return chain.from_iterable(self.blocks)


def freeze_all_but_last(body: nn.Module, count: int) -> None:
    stem, *blocks = _by_depth(body, "model.trainable_blocks")
    if count > len(blocks):
        problem = f"model.trainable_blocks is {count}, but the backbone has {len(blocks)} blocks"
        raise InputError(f"{problem}; lower it, or set it to none to train the whole backbone.")
    for group in (stem, *blocks[:-count]):
        for parameter in group:
            parameter.requires_grad_(False)
