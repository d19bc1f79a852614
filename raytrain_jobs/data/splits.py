"""Train, validation and test splits of records that have a `name`."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Generic, Protocol, TypeVar, cast

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.parts import Part, whole_of
from raytrain_jobs.data.scan import same_bytes
from raytrain_jobs.data.shards.records import ShardRecords, listed
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError

FRAME_NAMES = r"(.+)[_-]\w?\d+(\.\w+)?$"
_LEAST_FRAMES_A_VIDEO = 10
_LEAST_FILES = 20
_LEAST_FOLDERS = 5  # fewer are more likely classes than patients or sites
_KEPT_WITH = {"copies": "another `.rf.` copy", "duplicates": "an equal file", "folders": "their folder"}


class NamedImage(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def image(self) -> Path: ...


R = TypeVar("R", bound=NamedImage)


@dataclass(frozen=True)
class Layout(Generic[R]):
    """A data set as its format gives it, before a validation split is made."""

    splits: Mapping[str, Sequence[R]]
    format: str = field(default="auto", kw_only=True)
    sources: Sequence[Path] = field(default=(), kw_only=True)
    """The label files, tables and lists that were read, as far as the records do not name them."""

    @property
    def is_lazy(self) -> bool:
        """Whether going through its records would read all the data."""
        return any(isinstance(records, ShardRecords) for records in self.splits.values())


def page_of(record: NamedImage) -> int | None:
    """For a slice of a stack."""
    return getattr(record, "page", None)


def settle_splits(layout: Layout[R], config: ImageDataSection) -> tuple[dict[str, Sequence[R]], list[str]]:
    """Where the data has no validation split, one is taken from the training images, never from test.

    It also returns the kinds of `data.keep_together` that held any of those together.
    """
    splits = {split: records for split, records in layout.splits.items() if records}
    goes_by_name = bool(config.group_by or config.keep_together not in ("auto", []))
    if goes_by_name and layout.is_lazy:
        assume("data.group_by and data.keep_together need every sample, so all rows of the shards are listed.")
        splits = {split: listed(records, config) for split, records in splits.items()}
    if config.train_on != "train" and config.train_on in splits:
        splits["train"] = splits.pop(config.train_on)
    elif config.train_on != "train":
        splits.pop("train", None)
    if "train" not in splits:
        return splits, []
    key, split_off = ("val_fraction", _split_off_validation) if config.fold is None else ("fold", _split_off_fold)
    is_made_here = "val" not in splits or getattr(config, key) is not None
    if is_made_here and "val" in splits:
        del splits["val"]
        assume(f"data.{key} is set, so the data's own validation split is not used.")
    if isinstance(train := splits["train"], ShardRecords):
        if is_made_here:
            splits["train"], splits["val"] = train.parted(_validation_rows(train.counts(), "shard", config))
        return _in_order(splits), []
    _warn_of_parted_copies(splits)
    if is_made_here and not goes_by_name and any(map(_is_window, train)):
        return _in_order(splits | _split_off_windows(train, config)), []
    if is_made_here:
        groups, kinds = _groups(splits["train"], config, layout.format)
        return _in_order(splits | split_off(splits["train"], groups, config)), kinds
    if config.group_by:
        trained, scored = ({_group(record.name, config) for record in splits[split]} for split in ("train", "val"))
        shared = sorted(trained & scored)
        warn("The data's own train and val splits share these groups (data.val_fraction splits anew)", shared)
    return splits, []


def _in_order(splits: dict[str, Sequence[R]]) -> dict[str, Sequence[R]]:
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def _is_window(record: NamedImage) -> bool:
    return isinstance(record.image, Part) and record.image.sample is None


def _split_off_windows(records: Sequence[R], config: ImageDataSection) -> dict[str, Sequence[R]]:
    rasters, sides = defaultdict[str, list[R]](list), dict[str, list[R]](train=[], val=[])
    for record in records:
        rasters[record.name.rpartition("/")[0] if _is_window(record) else record.name].append(record)
    taken = _validation_rows({name: len(windows) for name, windows in rasters.items()}, "image", config)
    for name, windows in rasters.items():
        for place, record in enumerate(windows):
            sides["val" if place in taken[name] else "train"].append(record)
    return dict(sides)


def _validation_rows(counts: dict[str, int], kind: str, config: ImageDataSection) -> dict[str, range]:
    """For files that hold many samples: whole ones if there are enough, and else a stretch of each."""
    share, fold, folds, total = config.val_fraction or 0.1, config.fold, config.folds, sum(counts.values())
    if total < (least := 2 if fold is None else folds):
        raise InputError(f"{config.root} has {total} training samples, and splitting them takes {least}; add more.")
    if len(counts) >= max(_LEAST_FILES, least):
        names = sorted(counts, key=_draw)
        count = min(max(1, sum(_draw(name) <= share for name in names)), len(names) - 1)
        chosen = set(names[:count] if fold is None else names[fold::folds])
        taken = {name: range(size * (name in chosen)) for name, size in counts.items()}
        where = f"{len(chosen)} whole {kind}s"
    else:
        # What one file's stretch is rounded by carries over to the next.
        taken, ends = {}, dict(zip(counts, accumulate(counts.values()), strict=True))
        wanted = min(max(1, round(share * total)), total - 1)
        for name, size in counts.items():
            if fold is None:
                taken[name] = range(size - (ends[name] * wanted // total - (ends[name] - size) * wanted // total), size)
            else:
                sizes = [len(range((one - ends[name] + size) % folds, size, folds)) for one in range(folds)]
                taken[name] = range(sum(sizes[:fold]), sum(sizes[: fold + 1]))
        where = f"{'the last ones' if fold is None else 'a stretch'} of each {kind}"
    key, count = "data.val_fraction" if fold is None else "data.fold and data.folds", sum(map(len, taken.values()))
    assume(f"Validating on {count:,} of the {total:,} training samples: {where} ({key}).")
    return taken


def _original(record: NamedImage) -> str | None:
    """Roboflow names its augmented copies of `a.jpg` `a_jpg.rf.HASH.jpg`."""
    original, mark, _ = record.image.name.rpartition(".rf.")
    return original if mark else None


def _warn_of_parted_copies(splits: dict[str, Sequence[R]]) -> None:
    trained = set(map(_original, splits["train"])) - {None}
    for split in ("val", "test") if trained else ():
        fix = " (data.val_fraction splits the training images anew)" * (split == "val")
        copies = [record.image for record in splits.get(split, []) if _original(record) in trained]
        warn(f"Copies of the same photograph are in train and {split}, which flatters the score{fix}", copies)


def pick_split(splits: dict[str, Sequence[R]], split: str, config: ImageDataSection) -> Sequence[R]:
    if split == "all" and all(isinstance(records, ShardRecords) for records in splits.values()):
        runs = (run for records in splits.values() for run in cast(ShardRecords, records).runs)
        return ShardRecords(sorted(runs, key=lambda run: (run.shard.name, run.rows.start)))
    if split == "all":
        distinct = {(record.image, page_of(record)): record for records in splits.values() for record in records}
        return sorted(distinct.values(), key=lambda record: record.name)
    if split not in splits:
        fix = f"set data.train_on={next(iter(splits))}" if split == "train" and splits else "use --split all"
        problem = f"{config.root} has no labelled {split} split (it has: {', '.join(splits) or 'none'})"
        raise InputError(f"{problem}; check data.root, or {fix}.")
    return splits[split]


def _groups(records: Sequence[R], config: ImageDataSection, format: str) -> tuple[list[str], list[str]]:
    """A name for each record's group, and the kinds of `data.keep_together` that joined any."""
    names = [_group(record.name, config) for record in records]
    first_of: dict[str, str] = {}

    def first(name: str) -> str:
        while name in first_of:
            name = first_of[name]
        return name

    def join(keys: Sequence[object]) -> int:
        seen, joined = dict[object, str](), 0
        for name, key in zip(names, keys, strict=True):
            if key is not None and len(both := {first(seen.setdefault(key, name)), first(name)}) > 1:
                first_of[max(both)], joined = min(both), joined + 1
        return joined

    if any(page_of(record) is not None for record in records) and len({record.image for record in records}) > 1:
        join([record.image for record in records])
    if not config.group_by and len({whole_of(record.image) for record in records}) > 1:
        join([whole_of(record.image) if _is_window(record) else None for record in records])
    wanted, kinds = config.keep_together, []
    if wanted == "auto":
        has_sites = format == "paired" and len({record.image.parent for record in records}) >= _LEAST_FOLDERS
        wanted = [] if config.reading == 1 else ["copies"] if config.stream else ["copies", "duplicates"]
        wanted += ["folders"] if wanted and has_sites and not config.group_by else []
    for kind in wanted:
        if kind == "duplicates":
            keys = same_bytes(config.root, [record.image for record in records])
            keys = [key if page_of(record) in (None, 0) else None for key, record in zip(keys, records, strict=True)]
        else:
            keys = [_original(record) if kind == "copies" else record.image.parent for record in records]
        # With most images in one group, such as blank tiles, there would be nothing left to split.
        commonest, count = Counter(keys).most_common(1)[0]
        is_most, before = 2 * count > len(keys) and kind == "duplicates", dict(first_of)
        joined = join([None if is_most and key == commonest else key for key in keys])
        if joined and len(set(map(first, names))) == 1:
            first_of = before
            warn(f"All training images belong together ({kind}), so the split parts them", [config.root])
        elif joined:
            kinds.append(kind)
            assume(f"{joined} images stay on the side of {_KEPT_WITH[kind]} (data.keep_together).")
    return [first(name) for name in names], list(kinds)


def _split_off_validation(records: Sequence[R], groups: list[str], config: ImageDataSection) -> dict[str, Sequence[R]]:
    """By a hash of the name, so that an image stays on its side as others are added."""
    if len(records) == 1:
        return {"train": records, "val": records}
    if _is_one_stack(records):
        count = min(max(1, round((config.val_fraction or 0.1) * len(records))), len(records) - 1)
        assume(f"Validating on the last {count} of the {len(records)} slices of the only stack (data.val_fraction).")
        return {"train": records[:-count], "val": records[-count:]}
    draws = list(map(_draw, groups))
    if len(distinct := sorted(set(draws))) < 2:
        raise InputError(f"data.group_by is {config.group_by!r}, which puts all images in one group; change it.")
    threshold = min(max(config.val_fraction or 0.1, distinct[0]), distinct[-2])  # neither side is empty
    val = [record for record, draw in zip(records, draws, strict=True) if draw <= threshold]
    train = [record for record, draw in zip(records, draws, strict=True) if draw > threshold]
    assume(f"Validating on {len(val)} of the {len(records)} training images (data.val_fraction).")
    _warn_of_parted_videos(train, val, config)
    return {"train": train, "val": val}


def _split_off_fold(records: Sequence[R], groups: list[str], config: ImageDataSection) -> dict[str, Sequence[R]]:
    """Each group goes to the smallest fold so far, the large groups first. The seed has no say."""
    if _is_one_stack(records):  # neighbouring slices are alike
        groups = [str(place * config.folds // len(records)) for place in range(len(records))]
    sizes, filled, fold_of = Counter(groups), [0] * config.folds, {}
    if len(sizes) < config.folds:
        fix = "lower it" if len(sizes) > 1 else "add images, or change data.group_by"
        raise InputError(f"data.folds is {config.folds}, but the training images form {len(sizes)} groups; {fix}.")
    for group in sorted(sizes, key=lambda group: (-sizes[group], _draw(group))):
        fold_of[group] = filled.index(min(filled))
        filled[fold_of[group]] += sizes[group]
    val = [record for record, group in zip(records, groups, strict=True) if fold_of[group] == config.fold]
    train = [record for record, group in zip(records, groups, strict=True) if fold_of[group] != config.fold]
    assume(f"Validating on {len(val)} of the {len(records)} training images (data.fold and data.folds).")
    _warn_of_parted_videos(train, val, config)
    return {"train": train, "val": val}


def _is_one_stack(records: Sequence[R]) -> bool:
    return page_of(records[0]) is not None and len({record.image for record in records}) == 1


def _warn_of_parted_videos(train: list[R], val: list[R], config: ImageDataSection) -> None:
    if not config.group_by and _look_like_frames(train, val):
        risk = "The names look like frames of videos, and neighbouring frames on both sides flatter the score."
        assume(f"{risk} If they are, set data.group_by=prefix.")


def _look_like_frames(*sides: list[R]) -> bool:
    train, val = (Counter(match[1] for one in side if (match := re.search(FRAME_NAMES, one.name))) for side in sides)
    videos = {video for video, count in (train + val).items() if count >= _LEAST_FRAMES_A_VIDEO}
    return len(videos) > 1 and bool(videos & train.keys() & val.keys())


def _group(name: str, config: ImageDataSection) -> str:
    if config.group_by is None:
        return name
    pattern = {"prefix": FRAME_NAMES, "folder": r"(.*)/"}.get(config.group_by, config.group_by)
    if (match := re.search(pattern, name)) is None:
        raise InputError(f"data.group_by is {config.group_by!r}, which finds no group in {name!r}; change it.")
    return match[min(1, match.re.groups)] or ""


def _draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:6]) / 2**48
