"""CLIP's text side: a sentence for each bin, and their embeddings. Only a run's first start needs open_clip."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from raytrain_jobs.errors import InputError, explained, name_some
from raytrain_jobs.tasks.counting.config import Bins, CountingJob, CountModelConfig

_UNITS = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_FIX = "name a model of open_clip with its weights, such as ViT-B-16-quickgelu:openai, hf-hub:REPO or local-dir:FOLDER"


def _in_words(number: int) -> str:
    """Up to 99, and round hundreds. The original leaves the others in digits too."""
    small = f"{_UNITS} {_TEENS}".split()
    if number < 20:
        return small[number]
    if number < 100:
        return _TENS.split()[number // 10 - 2] + (f"-{small[number % 10]}" if number % 10 else "")
    return f"{small[number // 100]} hundred" if number < 1000 and number % 100 == 0 else str(number)


def bin_prompts(bins: Bins, prompt_type: str, category: str | None = None) -> list[str]:
    """The original says "more than four" of a bin that includes four; this says "at least"."""
    say = _in_words if prompt_type == "word" else str
    one, several = (category, category) if category else ("person", "people")

    def prompt(low: int, high: int | None) -> str:
        if high is not None and high > low:
            return f"There are between {say(low)} and {say(high)} {several}."
        amount = "no" if low == 0 and prompt_type == "word" else "at least " * (high is None) + say(low)
        return f"There is {amount} {one}." if low < 2 else f"There are {amount} {several}."

    return [prompt(cast(int, low), high) for low, high in bins]


def _open_clip() -> Any:
    if not find_spec("open_clip"):
        raise InputError("model.head is clip, which needs more libraries; install this package's [clip] extra.")
    import open_clip

    return open_clip


def text_width(config: CountModelConfig) -> int:
    """It reads only the encoder's settings, and no weights."""
    open_clip, (name, tag) = _open_clip(), config.text_model
    problem = f"model.text_encoder is {config.text_encoder!r}"
    with explained((OSError, ValueError, KeyError), f"{problem}, whose settings cannot be read", _FIX):
        if not (settings := open_clip.get_model_config(name)):
            raise InputError(f"{problem}, which open_clip does not have; {_FIX}.")
        width = settings["embed_dim"]
    if tag and not open_clip.is_pretrained_cfg(name, tag) and not Path(tag).is_file():
        tags = name_some(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise InputError(f"{problem}, but {tag} is neither a file nor a tag of {name}; its tags are {tags}.")
    return width


def embed_prompts(job: CountingJob) -> Tensor:
    """[maps x bins, width], each of length 1."""
    config, open_clip, (name, tag) = job.model, _open_clip(), job.model.text_model
    if (width := text_width(config)) != config.text_width:
        problem = f"model.text_width is {config.text_width}, but that of {config.text_encoder} is {width}"
        raise InputError(f"{problem}; set it to auto.")
    categories = job.data.category_names or [""]
    prompts = [one for name in categories for one in bin_prompts(cast(Bins, config.bins), config.prompt_type, name)]
    fix = "check the connection and HF_HOME, or give a folder with its files as local-dir:FOLDER"
    with explained((OSError, RuntimeError, ImportError), f"Cannot load model.text_encoder {config.text_encoder}", fix):
        clip = open_clip.create_model(name, tag, require_pretrained=config.has_text_weights).eval()
        tokens = open_clip.get_tokenizer(name)(prompts)
    with torch.no_grad():
        return clip.encode_text(tokens, normalize=True)
