"""The text head and prompt tuning on a small random CLIP, against computations written out here."""

import copy
import math
import sys
from unittest.mock import patch

import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.optimizers import build_optimizer, optimized_parameters
from raytrain_jobs.tasks.counting.clip_text import bin_prompts
from tests.support import REPOSITORY, weights
from tests.tasks.counting.test_categories import task_of


def test_the_prompts():
    bins = [[0, 0], [1, 1], [2, 2], [3, 42], [43, 300], [301, None]]
    assert bin_prompts(bins, "word") == [
        "There is no person.",
        "There is one person.",
        "There are two people.",
        "There are between three and forty-two people.",
        "There are between forty-three and three hundred people.",
        "There are at least 301 people.",
    ]
    assert bin_prompts(bins[:3], "number") == ["There is 0 person.", "There is 1 person.", "There are 2 people."]
    assert bin_prompts([[0, 0], [1, None]], "word", "WBC") == ["There is no WBC.", "There is at least one WBC."]


def embedding(tensors, sentence):
    """CLIP's text tower, of one block with two heads."""

    def layer(name, function, values, *shape):
        return function(values, *shape, tensors[f"{name}weight"], tensors[f"{name}bias"])

    tokens, block = open_clip.tokenize(sentence)[0], "transformer.resblocks.0."
    tokens = tokens[: tokens.tolist().index(49407) + 1]
    states = tensors["token_embedding.weight"][tokens] + tensors["positional_embedding"][: len(tokens)]
    projected = layer(f"{block}attn.in_proj_", F.linear, layer(f"{block}ln_1.", F.layer_norm, states, [16]))
    queries, keys, values = projected.view(-1, 3, 2, 8).unbind(1)
    attention = ((keys * queries[-1]).sum(dim=2, keepdim=True) / math.sqrt(8)).softmax(dim=0)  # of the end token
    end = states[-1] + layer(f"{block}attn.out_proj.", F.linear, (attention * values).sum(dim=0).flatten())
    hidden = F.gelu(layer(f"{block}mlp.c_fc.", F.linear, layer(f"{block}ln_2.", F.layer_norm, end, [16])))
    end = end + layer(f"{block}mlp.c_proj.", F.linear, hidden)
    return layer("ln_final.", F.layer_norm, end, [16]) @ tensors["text_projection"]


@pytest.mark.parametrize("is_deep", [True, False])
@torch.no_grad()
def test_the_model_is_clip_ebc(tiny_job, tiny_data, is_deep):
    bins = ("model.bins=[[0,0],[1,1],[2,null]]", "model.anchors=[0,1,2.5]", f"model.deep_prompts={is_deep}")
    task = task_of(tiny_job("clip"), "data.by_category=false", "model.downscale=1", "model.reduction=8", *bins)
    model = task.training.build_model(first_start=True).eval()
    images = 255 * torch.rand(2, 3, 160, 160)  # the size of the ViT's own positions
    prompts, own = model.prompts.tokens, model.state_dict()
    assert prompts.shape == (2 if is_deep else 1, 2, 64)
    assert 0.9 < prompts.abs().max() / math.sqrt(6 / (3 * 16 + 64)) <= 1

    vit = model.body.features["model"]
    mean, deviation = (torch.tensor(of).view(3, 1, 1) for of in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    patches = vit.patch_embed.proj((images / 255 - mean) / deviation).flatten(2).mT
    tokens = torch.cat([vit.cls_token.expand(2, 1, 64), patches], dim=1) + vit.pos_embed
    for number, block in enumerate(vit.blocks):
        if is_deep or number == 0:
            tokens = torch.cat([tokens[:, :1], prompts[number].expand(2, 2, 64), tokens[:, -100:]], dim=1)
        tokens = block.forward(tokens)  # without the hooks
    grid = F.layer_norm(tokens[:, -100:], [64], eps=1e-6).mT.reshape(2, 64, 10, 10)
    features = F.interpolate(grid, size=20, mode="bilinear")
    inner = F.conv2d(features, own["head.0.conv1.weight"], padding=1).relu()  # a new batch norm changes nothing
    features = (features + F.conv2d(inner, own["head.0.conv2.weight"], padding=1)).relu()
    projected = F.conv2d(features, own["cls.projection.weight"])

    clip = load_file(f"{tiny_data('clip')}-text/open_clip_model.safetensors")
    sentences = ["There is no person.", "There is one person.", "There are at least two people."]
    cosines = [F.cosine_similarity(projected, embedding(clip, one).view(1, -1, 1, 1)) for one in sentences]
    logits = torch.stack(cosines, dim=1) / 0.07
    density = (logits.softmax(dim=1) * torch.tensor([0, 1, 2.5]).view(3, 1, 1)).sum(dim=1, keepdim=True)
    torch.testing.assert_close(model(images), torch.cat([density, logits], dim=1), rtol=0, atol=1e-3)

    average = copy.deepcopy(model)  # as for train.ema, whose hooks must take its own prompts
    prompts.neg_()
    assert (model(images) - average(images)).abs().max() > 1e-3


def test_only_the_prompts_and_the_head_learn_and_the_weights_need_no_open_clip(trained, tiny_job, tiny_data):
    early, late = weights(raytrain_jobs.train(tiny_job("clip"), "train.steps=1").run), weights(trained("clip"))
    moved = {name for name in late if not torch.equal(early[name], late[name])}
    assert {name.partition(".")[0] for name in moved} == {"prompts", "head", "cls"}
    assert "cls.logit_scale" in moved and "cls.text" not in moved
    with patch.dict(sys.modules, {"open_clip": None}):
        assert raytrain_jobs.load(trained("clip"))(tiny_data("clip") / "images/00.png")["count"] > 0
        with pytest.raises(InputError, match=r"\[clip\]"):
            task_of(tiny_job("clip"))


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        (["model.text_encoder=none"], "model.text_encoder is missing"),
        (["model.text_encoder=RN50", "model.pretrained=true"], "names no weights"),
        (["model.text_encoder=RN5:openai"], "which open_clip does not have"),
        (["model.text_encoder=RN50:open"], "its tags are openai"),
        (["model.text_encoder=local-dir:/no/such"], "whose settings cannot be read"),
        (["model.text_width=8"], "is 24; set it to auto"),
        (["model.head=zip", "loss={}"], "has no effect unless model.head is clip"),
        (["model.prompt_tokens=0", "model.deep_prompts=false"], "has no effect without model.prompt_tokens"),
        (["model.backbone=test_resnet"], "test_resnet cannot take prompts"),
    ],
)
def test_mistakes_are_named(tiny_job, overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        task_of(tiny_job("clip"), *overrides).training.build_model(first_start=True)


def test_a_text_encoder_without_its_weights_is_not_taken_for_a_random_one(tiny_job, tiny_data, tmp_path):
    name = "open_clip_config.json"
    (tmp_path / name).write_bytes((tiny_data("clip").with_name("clip-text") / name).read_bytes())
    with pytest.raises(InputError, match=r"Cannot load model\.text_encoder"):
        task_of(tiny_job("clip"), f"model.text_encoder=local-dir:{tmp_path}").training.build_model(first_start=True)


def test_init_suits_a_vit_or_the_text_head_that_is_asked_for(tiny_data, tmp_path):
    given = ("model.backbone=test_vit", "model.head=clip", f"model.text_encoder=local-dir:{tiny_data('clip')}-text")
    job = task_of(raytrain_jobs.init("counting", tiny_data("clip"), *given, out=tmp_path / "job.yaml").job).job
    assert (job.optimizer.lr, job.model.decoder, job.model.stages) == (1e-4, [], None)


@pytest.mark.slow
def test_clips_resnet_is_undilated_under_a_wide_bottleneck_and_takes_any_size(tiny_data):
    job = read_job(REPOSITORY / "jobs/counting/clip-ebc-resnet.yaml", [f"data.root={tiny_data('counting')}"])
    model = task_of(job).training.build_model(first_start=False).eval()
    with torch.no_grad():
        assert model(torch.zeros(1, 3, 72, 99)).shape == (1, 1 + 5, 9, 13)
        assert model.body.features(torch.zeros(1, 3, 64, 64))[-1].shape == (1, 2048, 4, 4)
    assert {layer.dilation for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)} == {(1, 1)}
    kernels = [tuple(one.shape) for one in (*model.head.parameters(), model.cls.projection.weight) if one.ndim == 4]
    assert kernels == [(2048, 2048, 1, 1), (2048, 2048, 3, 3), (2048, 2048, 1, 1), (1024, 2048, 1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shanghaitech-a", "shanghaitech-b", "clip-ebc-resnet", "clip-ebc-vit"])
def test_a_full_size_recipe_takes_a_step(tiny_data, name):
    job = read_job(REPOSITORY / f"jobs/counting/{name}.yaml", [f"data.root={tiny_data('counting')}"])
    job["model"] |= {"pretrained": False}
    if encoder := job["model"].get("text_encoder"):
        job["model"]["text_encoder"] = encoder.removesuffix(":openai")
        assert open_clip.is_pretrained_cfg(*encoder.split(":"))
    task = task_of(job, "data.augment.crop=32", "train.batch_size=2", "train.micro_batch_size=2")
    model, samples = task.training.build_model(first_start=True).train(), task.data.training_samples()
    optimizer = build_optimizer(task.job, task.training.parameter_groups(model))
    batch, trained = task.data.collate([samples.load(0), samples.load(1)]), optimized_parameters(optimizer)
    first, loss = trained[0].detach().clone(), task.training.step(model, batch).loss
    loss.backward()
    optimizer.step()
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in trained)
    assert trained[0].grad.any() and not torch.equal(first, trained[0])
