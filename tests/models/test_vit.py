import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import constants as hub
from safetensors.torch import save_file
from timm.models import register_model

from raytrain_jobs import InputError
from raytrain_jobs.config.image_job import DINOV2, BackboneSection
from raytrain_jobs.engine.optimizers import build_optimizer
from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.models.backbones import build_backbone, is_plain_vit
from raytrain_jobs.models.transfer import start_from
from raytrain_jobs.tasks import build_task

WIDTH, HEADS, DEPTH, GRID = 16, 2, 3, 3


@register_model
def tiny_dinov2(pretrained=False, **options):
    sizes = {"embed_dim": WIDTH, "num_heads": HEADS, "depth": DEPTH, "img_size": 14 * GRID}
    return timm.create_model("vit_small_patch14_dinov2", **sizes | options)


@pytest.fixture
def dinov2_file(tmp_path, monkeypatch):
    """Random weights in transformers' names, in a cache as the hub's client leaves it."""
    monkeypatch.setitem(DINOV2, "facebook/dinov2-small", "tiny_dinov2")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name, find=timm.get_pretrained_cfg: find("resnet18"))
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    shapes["embeddings.position_embeddings"] = (1, 1 + GRID**2, WIDTH)
    for block in (f"encoder.layer.{number}" for number in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (WIDTH, WIDTH)
        layers |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        layers |= {f"{block}.norm{number}": (WIDTH,) for number in (1, 2)}
        shapes |= {f"{block}.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    repository = tmp_path / "models--facebook--dinov2-small"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    save_file(tensors, file := repository / "snapshots" / "abc" / "model.safetensors")
    return file, tensors


def dinov2_features(weights, images):
    """DINOv2's forward pass, straight from the file's names."""

    def layer(function, name, x, *more, **options):
        return function(x, *more, weights[f"{name}.weight"], weights[f"{name}.bias"], **options)

    def norm(name, x):
        return layer(F.layer_norm, name, x, (WIDTH,), eps=1e-6)

    patches = layer(F.conv2d, "embeddings.patch_embeddings.projection", images, stride=14).flatten(2).mT
    x = torch.cat([weights["embeddings.cls_token"], patches], 1) + weights["embeddings.position_embeddings"]
    for block in (f"encoder.layer.{number}" for number in range(DEPTH)):
        normed = norm(f"{block}.norm1", x)
        query, key, value = (
            layer(F.linear, f"{block}.attention.attention.{part}", normed)
            .view(-1, HEADS, WIDTH // HEADS)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        mixed = ((query @ key.mT / (WIDTH // HEADS) ** 0.5).softmax(-1) @ value).swapaxes(0, 1).flatten(1)
        x = x + weights[f"{block}.layer_scale1.lambda1"] * layer(F.linear, f"{block}.attention.output.dense", mixed)
        hidden = F.gelu(layer(F.linear, f"{block}.mlp.fc1", norm(f"{block}.norm2", x)))
        x = x + weights[f"{block}.layer_scale2.lambda1"] * layer(F.linear, f"{block}.mlp.fc2", hidden)
    return norm("layernorm", x)[:, 1:].mT.reshape(1, WIDTH, GRID, GRID)


def task_of(optimizer=None, **model):
    data, start = {"root": ".", "classes": ["a", "b"]}, {} if "factory" in model else {"pretrained": False}
    return build_task({"task": "segmentation", "data": data, "model": start | model, "optimizer": optimizer})


@pytest.mark.parametrize("source", ["cache", "init_from"])
def test_dinov2_computes_what_its_hugging_face_file_says(dinov2_file, source):
    (file, tensors), images = dinov2_file, torch.randn(1, 3, 14 * GRID, 14 * GRID)
    start = {"pretrained": True} if source == "cache" else {"init_from": str(file)}
    task = task_of(architecture="linear", backbone="facebook/dinov2-small", **start)
    model = task.training.build_model(first_start=True)
    if source == "init_from":
        assert "Started anew: cls.weight, cls.bias." in start_from(task.job, model, task.training.transferable)
    torch.testing.assert_close(model.body(images), dinov2_features(tensors, images), rtol=1e-3, atol=1e-3)


def test_dinov2_takes_other_bands_and_says_when_it_cannot_be_fetched(dinov2_file):
    config = BackboneSection(backbone="facebook/dinov2-small")
    assert build_backbone(config, True, 8, 8, bands=5)(torch.rand(1, 5, 30, 65)).shape == (1, WIDTH, 4, 9)
    dinov2_file[0].unlink()
    with pytest.raises(InputError, match=r"Cannot download the weights of model.backbone facebook/dinov2-small"):
        build_backbone(config, True, 8, 8)


def test_the_final_norm_is_kept_only_where_no_released_job_changes():
    def has_norm(**model):
        built = task_of(backbone="test_vit", **model).training.build_model(first_start=False)
        return "body.features.model.norm.weight" in built.state_dict()

    assert [has_norm(head_channels=4), has_norm(head_channels=4, final_norm=True)] == [False, True]
    assert [has_norm(architecture="linear"), has_norm(architecture="linear", final_norm=False)] == [True, False]
    assert [is_plain_vit(name) for name in ("test_vit", "test_resnet", "test_efficientnet")] == [True, False, False]


@pytest.mark.parametrize("stride", [8, 16, 32])
def test_cells_lie_where_their_pixels_do_whatever_the_patch_size(dinov2_file, stride):
    body = build_backbone(BackboneSection(backbone="facebook/dinov2-small"), False, stride, stride)

    def patch_centres(images, **options):
        return [(14 * torch.arange(images.shape[-1] // 14) + 7.0).expand(1, 1, images.shape[-2] // 14, -1)]

    body.features["model"].forward_intermediates = patch_centres
    found = body(torch.zeros(1, 3, 14, 300))
    assert found.shape[-2:] == (-(-14 // stride), -(-300 // stride))
    torch.testing.assert_close(found[0, 0, 0, 1:-1], stride * (torch.arange(found.shape[-1])[1:-1] + 0.5))


@pytest.mark.parametrize(
    ("backbone", "trained"),
    [
        ("test_vit", ("model.blocks.4.", "model.blocks.5.", "model.norm.")),
        ("test_resnet", ("layer3.0.", "layer4.0.")),
    ],
)
def test_only_the_last_blocks_are_trained(backbone, trained):
    body = task_of(architecture="linear", backbone=backbone, trainable_blocks=2).training.build_model(False).body
    parameters = dict(body.features.named_parameters())
    assert [name for name in parameters if parameters[name].requires_grad] == [
        name for name in parameters if name.startswith(trained)
    ]


@pytest.mark.parametrize("backbone", ["test_efficientnet", "mobilenetv3_small_050"])
def test_the_last_blocks_are_those_that_the_kept_stages_use(backbone):
    model = {"backbone": backbone, "pretrained": False, "stages": 3, "trainable_blocks": 1, "bins": "none"}
    body = build_task({"task": "counting", "data": {"root": "."}, "model": model}).training.build_model(False).body
    body(torch.rand(2, 3, 32, 32)).sum().backward()
    assert {parameter.grad is None for parameter in body.parameters() if parameter.requires_grad} == {False}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "facebook/dinov2-small", "architecture": "unet"}, "is unet, which cannot take facebook/dinov2"),
        ({"backbone": "facebook/dinov2-smal"}, "try facebook/dinov2-small"),
        ({"backbone": "test_resnet", "final_norm": True}, "final_norm is set, but has no effect on test_resnet"),
        ({"backbone": "test_vit", "architecture": "dpt", "final_norm": True}, "final_norm is True, but has no effect"),
        ({"architecture": "linear", "head_channels": 8}, "head_channels is 8, but has no effect on linear"),
        ({"backbone": "test_vit", "architecture": "linear", "norm": "frozen"}, "linear head has no batch norm"),
        ({"freeze_backbone": True, "trainable_blocks": 1}, "trainable_blocks is 1, but has no effect"),
        ({"backbone": "test_vit", "architecture": "linear", "trainable_blocks": 7}, "the backbone has 6 blocks"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        task_of(**model).training.build_model(first_start=False)


def test_each_block_learns_at_its_rate_and_norms_and_biases_do_not_decay():
    optimizer = {"name": "sgd", "momentum": 0.0, "lr": 1.0, "group_lr": {"body": 0.5}, "weight_decay": 0.25}
    optimizer |= {"layer_decay": 0.5, "decay_norms_and_biases": False}
    task = task_of(optimizer, architecture="linear", backbone="test_vit")
    model = task.training.build_model(first_start=False)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.ones_like(parameter)
    stepper = build_optimizer(task.job, task.training.parameter_groups(model))
    for group in stepper.param_groups:
        group["lr"] = group["lr_ratio"]
    stepper.step()
    moved = {name.removeprefix("body.features.model."): 1 - value.mean() for name, value in model.state_dict().items()}
    expected = {
        "cls.weight": 1.25,
        "cls.bias": 1,
        "norm.weight": 0.5,
        "blocks.5.attn.qkv.weight": 0.5 * 1.25,
        "blocks.4.attn.qkv.bias": 0.25,
        "blocks.0.norm1.weight": 0.5**6,
        "patch_embed.proj.weight": 0.5**6 * 1.25,
    }
    assert {name: float(moved[name]) for name in expected} == pytest.approx(expected)


def test_decay_settings_without_effect_are_refused():
    for model in ({"freeze_backbone": True}, {"trainable_blocks": 1}, {"factory": "torch.nn:Identity"}):
        with pytest.raises(InputError, match=r"optimizer\.layer_decay is 0\.5, but has no effect"):
            task_of({"layer_decay": 0.5}, **model)
    with pytest.raises(InputError, match=r"optimizer\.layer_decay is 0\.5, but has no effect"):
        build_task({"task": "rendering", "data": {"root": "."}, "optimizer": {"layer_decay": 0.5}})
    with pytest.raises(InputError, match=r"optimizer\.decay_norms_and_biases is False, but has no effect"):
        task_of({"name": "adamw", "decay_norms_and_biases": False})


def test_the_export_holds_at_sizes_that_are_no_whole_patches(dinov2_file, tmp_path):
    task = task_of(architecture="conv", backbone="facebook/dinov2-small", head_channels=4, pretrained=True)
    model, image = task.training.build_model(first_start=True).eval(), torch.randint(256, (1, 45, 31, 3)).byte()
    vit = model.body.features["model"]
    vit.blocks = vit.blocks[:1]  # tracing takes seconds a block
    with torch.no_grad():
        file = write_onnx(model, task.job, lambda logits: {"logits": logits}, {}, tmp_path)
        (found,) = onnxruntime.InferenceSession(file).run(None, {"image": image.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), model(image.permute(0, 3, 1, 2)), rtol=1e-3, atol=1e-4)
