import pytest
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import constants as hub
from safetensors.torch import save_file

from raytrain_jobs import InputError
from raytrain_jobs.config.image_job import BackboneSection
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.models.backbones import Backbone


@pytest.mark.parametrize(
    "name", ["resnet18", "vgg11", "mobilenetv3_small_050", "convnext_atto", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_any_backbone_gives_features_at_the_stride(name):
    backbone = Backbone(name, pretrained=False, stride=8, dilate_to=8).eval()
    assert backbone(torch.rand(1, 3, 70, 45)).shape == (1, backbone.channels, 9, 6)


def test_resnets_are_dilated_not_resized():
    features = Backbone("resnet18", pretrained=False, stride=8, dilate_to=8).features
    assert (features.layer3[1].conv2.dilation, features.layer4[1].conv2.dilation) == ((2, 2), (4, 4))


def test_pretrained_weights_come_from_the_cache_or_get_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Cannot download the weights .* set model.pretrained=false"):
        Backbone("test_resnet.r160_in1k", pretrained=True, stride=8, dilate_to=8)

    repository, stored = tmp_path / "models--timm--test_resnet.r160_in1k", timm.create_model("test_resnet").state_dict()
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    save_file(stored, repository / "snapshots" / "abc" / "model.safetensors")
    loaded = Backbone("test_resnet.r160_in1k", pretrained=True, stride=8, dilate_to=8).features.state_dict()
    torch.testing.assert_close(dict(loaded), {name: stored[name] for name in loaded})


@pytest.mark.parametrize("size", [(5, 7), (32, 32), (33, 100), (70, 41)])
@pytest.mark.parametrize("reduction", [1, 8])
@pytest.mark.parametrize("overlap", [0, 0.5])
def test_windows_give_what_a_local_model_gives_on_the_whole(size, reduction, overlap):
    image, seen = torch.rand(1, 3, *size), []

    def block_sums(part):
        seen.append(max(part.shape[-2:]))
        return F.avg_pool2d(part, reduction, ceil_mode=True, divisor_override=1)

    config = BackboneSection(backbone="resnet18", window=32, window_overlap=overlap)
    tiled = infer(block_sums, image, config, reduction)
    assert max(seen) <= 32
    torch.testing.assert_close(tiled, block_sums(image))
