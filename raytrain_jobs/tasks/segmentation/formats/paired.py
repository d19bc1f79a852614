"""Images and masks anywhere in a folder: it pairs them, and chooses among several sets of masks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from raytrain_jobs.data import listing
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.pairing import pair_by_name
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.class_tables import with_table
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.formats.file_sets import (
    FILES_LOOKED_AT,
    IMAGE_WORDS,
    FileSet,
    file_sets,
    mask_candidates,
    named_masks,
)
from raytrain_jobs.tasks.segmentation.masks import MaskLayout, MaskRecord

_LEAST_SHARE_OF_A_RIVAL = 0.2
_Pairs = dict[Path, Path]


@data_format(
    "paired",
    tasks=["segmentation"],
    looks_like="images and masks whose paths share a name or a number; else say where they are, in data.masks",
    keys=["images"],
    order=2 * LATER,
)
def read_paired(root: Path, config: SegDataConfig) -> MaskLayout | None:
    if config.reading == 1:
        return None
    files = listing.find_images(root)
    sets, named = file_sets(files, root), named_masks(files, root)
    given_images, given_masks = _given(root, config.images, "data.images"), _given(root, config.masks, "data.masks")
    named = set(given_masks.files) | named if given_masks else named
    pool = given_images.files if given_images else files
    pool = [file for file in pool if file not in named] or pool
    candidates = [given_masks] if given_masks else mask_candidates(sets, named, set(pool) if given_images else set())
    rivals, several = list[FileSet](), dict[Path, list[Path]]()
    if found := _first_pairing(candidates, pool, [] if given_images else sets, named, root):
        images, masks, pairs = found
        if not given_masks:
            masks, pairs, rivals = _best_masks(images, masks, pairs, candidates, named, root)
        several = {image: [mask] for image, mask in pairs.items()}
    else:
        images, masks = FileSet(None, pool), given_masks or FileSet(None, sorted(named, key=str))
    spare = {*masks.files, *(() if given_masks else named)}.difference(
        *several.values(), *(one.files for one in rivals)
    )
    for image, mask in _owners(images.files, sorted(spare, key=str), root):
        if given_masks or not found or (image in several and several[image][0].parent == mask.parent):
            several.setdefault(image, []).append(mask)
    partners = {mask for of in several.values() for mask in of}
    if not found and 2 * len(partners) <= len(masks.files):
        if given_masks or (given_images and config.format != "auto"):
            raise _no_pairs(root, masks.files, given_images, files)
        return None
    if joined := [image.name for image, of in several.items() if len(of) > 1]:
        assume(f"Several masks of one image are joined, and the higher value wins (data.masks): {name_some(joined)}.")
    warn("Left out, for want of a mask", [file for file in images.files if file not in several])
    warn("Left out, for want of an image", [file for file in masks.files if file not in partners])
    layout = MaskLayout(
        _by_split(several, root), format="paired", chosen_masks=masks.glob if rivals and not joined else None
    )
    return with_table(layout, root, config, look_deeper=True)


def _first_pairing(
    candidates: list[FileSet], pool: list[Path], sets: list[FileSet], named: set[Path], root: Path
) -> tuple[FileSet, FileSet, _Pairs] | None:
    """The images from `pool`, their masks, and the pairs."""
    for masks in candidates:
        taken = set(masks.files)
        images, pairs = _images_for(masks, [file for file in pool if file not in taken], sets, root)
        if not pairs or 2 * len(pairs) < min(len(masks.files), len(images.files)):
            continue
        used = {*taken, *images.files, *named}
        others = FileSet(None, [file for file in pool if file not in used])
        if images.looks_like_masks and 2 * len(others.files) > len(pairs) and not others.looks_like_masks:
            continue
        if taken <= named or images.values > masks.values:
            return images, masks, pairs
    return None


def _owners(images: list[Path], masks: list[Path], root: Path) -> Iterator[tuple[Path, Path]]:
    """Each mask with the image whose name it starts with, or whose name one of its folders has."""
    uses = Counter(image.stem for image in images)
    by_stem = {image.stem: image for image in images if uses[image.stem] == 1}
    for mask in masks:
        starts = [mask.stem[: cut.start()] for cut in re.finditer(r"[_. -]|$", mask.stem)]
        names = [*starts[::-1], *mask.parts[len(root.parts) : -1][::-1]]
        if image := next((by_stem[name] for name in names if name in by_stem), None):
            yield image, mask


def _given(root: Path, globs: list[str] | None, key: str) -> FileSet | None:
    if not globs:
        return None
    files = [file for file in listing.matching(root, globs, key) if file.suffix.lower() in listing.IMAGE_SUFFIXES]
    if not files:
        raise InputError(f"{key} is {globs}, which names no image file in {root}; correct it.")
    return FileSet(", ".join(globs), files)


def _no_pairs(root: Path, masks: list[Path], images: FileSet | None, files: list[Path]) -> InputError:
    taken = set(masks)
    others = [file for file in (images.files if images else files) if file not in taken]
    shown = [name_some([file.relative_to(root).as_posix() for file in side], 3) or "none" for side in (masks, others)]
    fix = "give each mask its image's name, or narrow them with data.masks and data.images"
    return InputError(f"The masks ({shown[0]}) do not pair with the images ({shown[1]}) in {root}; {fix}.")


def _images_for(masks: FileSet, rest: list[Path], sets: list[FileSet], root: Path) -> tuple[FileSet, _Pairs]:
    whole = FileSet(None, rest)
    pairs, members = pair_by_name(whole.files, masks.files, root), set(whole.files)
    if len(pairs) > 0.6 * len(members):
        return whole, pairs
    parts = [one for one in sets if members.issuperset(one.files) and 2 * len(one.files) >= len(masks.files)]
    tried = [(one, pair_by_name(one.files, masks.files, root)) for one in parts]
    best: list[tuple[FileSet, _Pairs]] = []
    for one, found in sorted(tried, key=lambda option: (-len(option[1]), len(option[0].files))):
        is_new = all(found.keys().isdisjoint(other) for _, other in best)
        if found and is_new and len(found) >= max(len(pairs), 0.9 * len(best[0][1]) if best else 0):
            best.append((one, found))
    if len(best) > 1:
        best = [option for option in best if IMAGE_WORDS.search(option[0].glob or "")] or best
    if len(best) > 1:
        best = [option for option in best if not option[0].looks_like_masks] or best
    if len(best) > 1 and not all(one.looks_like_masks and one.values <= masks.values for one, _ in best):
        choices = " or ".join(f"'data.images={one.glob}'" for one, _ in best)
        raise InputError(f"{root} has {len(best)} sets of images for the same masks; choose with {choices}.")
    return best[0] if best else (whole, pairs)


def _best_masks(
    images: FileSet, first: FileSet, pairs: _Pairs, candidates: list[FileSet], named: set[Path], root: Path
) -> tuple[FileSet, _Pairs, list[FileSet]]:
    """With the other sets that pair with these images."""
    members = set(images.files)
    others = [one for one in candidates if one is not first and members.isdisjoint(one.files) and one.looks_like_masks]
    options = [(first, pairs), *((one, pair_by_name(images.files, one.files, root)) for one in others)]
    options = [option for option in options if len(option[1]) >= _LEAST_SHARE_OF_A_RIVAL * len(pairs)]
    if any(one.glob and len(found) >= len(pairs) for one, found in options):  # then no mix of several is needed
        options = [option for option in options if option[0].glob]

    def rank(option: tuple[FileSet, _Pairs]) -> tuple[object, ...]:
        one, found = option
        ties = len(one.files), one.files[0] not in named, len(one.files[0].parts)
        return not _sizes_fit(found), one.is_field_of_view, -len(found), *ties

    options.sort(key=rank)
    distinct = options[:1]
    for one, found in options[1:]:
        if one.glob and all(set(one.files).isdisjoint(other.files) for other, _ in distinct):
            distinct.append((one, found))
    (masks, pairs), *rivals = distinct
    for rival, found in rivals:
        if _sizes_fit(found):
            _say_choice(masks, rival, len(found) < len(pairs))
    return masks, pairs, [rival for rival, _ in rivals]


def _sizes_fit(pairs: _Pairs) -> bool:
    for image, mask in islice(pairs.items(), FILES_LOOKED_AT):
        with suppress(InputError):
            if sorted(upright_size(image)) == sorted(upright_size(mask)):
                return True
    return False


def _say_choice(masks: FileSet, rival: FileSet, is_smaller: bool) -> None:
    reason = "cover fewer images" if is_smaller else "would do as well"
    if rival.is_field_of_view and not masks.is_field_of_view:
        reason = "are much the same in every image, as a field of view is"
    said = f"The masks are {masks.glob or 'those named so'}. Those of {rival.glob} {reason}"
    assume(f"{said}; 'data.masks={rival.glob}' takes them instead, and a list of globs joins them.")


def _by_split(masks: dict[Path, list[Path]], root: Path) -> dict[str, list[MaskRecord]]:
    """By a word in a folder's name, or else by the start of one in the path, as in `testcrop` or `testA_1.png`."""
    names = {image: listing.stem_below(image, root) for image in masks}
    split_of = {image: listing.split_in_path(image.parent, root) for image in masks}
    if set(split_of.values()) == {"train"}:
        loose = {image: re.findall("(?<![a-z])(train|val|test)", name.lower()) for image, name in names.items()}
        if all(loose.values()) and {"train"} < {words[-1] for words in loose.values()}:
            split_of = {image: words[-1] for image, words in loose.items()}
    uses, splits = Counter(names.values()), defaultdict(list)
    for image, (mask, *more) in masks.items():
        name = names[image] + image.suffix * (uses[names[image]] > 1)
        splits[split_of[image]].append(MaskRecord(name, image, mask, more=tuple(more)))
    return {split: sorted(records, key=lambda record: record.name) for split, records in splits.items()}


def has_better_masks(splits: dict[str, list[MaskRecord]], root: Path, may_change: bool) -> bool:
    """For masks that were picked by their folder's name. Of other folders that would do as well, it says so."""
    records = splits.get("train") or next(iter(splits.values()))
    if not records:
        return False
    used = {parent for of in splits.values() for one in of for parent in (one.image.parent, one.mask.parent)}
    used |= {above for folder in used for above in folder.parents}
    above = [folder for folder in records[0].mask.parents if folder.is_relative_to(root) and folder != root]
    for own in above:
        masks = FileSet(f"**/{own.name}/**", [record.mask for record in records])
        for folder in (folder for folder in listing.subfolders(own.parent) if folder not in used):
            found = pair_by_name([record.image for record in records], listing.find_images(folder), root)
            rival = FileSet(f"**/{folder.name}/**", list(found.values()))
            if len(found) >= _LEAST_SHARE_OF_A_RIVAL * len(records) and rival.looks_like_masks:
                if not masks.is_field_of_view or rival.is_field_of_view:
                    _say_choice(masks, rival, len(found) < len(records))
                elif may_change:
                    return True
                else:
                    doubt = "Much the same in every image, as a field of view is, and perhaps no labels"
                    warn(f"{doubt} ('data.masks={rival.glob}' takes others)", [own])
    return False
