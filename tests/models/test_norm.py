import torch
from torch import nn

from raytrain_jobs.config.image_job import BackboneSection
from raytrain_jobs.models.backbones import prepare_for_training


class Shifted(nn.GroupNorm):
    def forward(self, maps, shift=0):
        return super().forward(maps) + shift


def test_group_norm_is_float32_under_autocast_and_keeps_its_arguments():
    layer, maps = Shifted(2, 4), torch.randn(1, 4, 5, 5).bfloat16()
    expected = layer(maps.float(), 3)
    prepare_for_training(layer, layer, BackboneSection(backbone="resnet18"))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(maps, 3), expected)
        torch.testing.assert_close(layer(maps=maps.float(), shift=3), expected)
    torch.testing.assert_close(layer.double()(maps.double(), 3), expected.double(), atol=1e-5, rtol=0)
