"""Formats with a mask file for each image: plain folders, CamVid, Pascal VOC, Cityscapes and ADE20K."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data import listing
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.class_tables import sampled_colours, with_table
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.formats.paired import has_better_masks, read_paired
from raytrain_jobs.tasks.segmentation.masks import IGNORED, MaskLayout, MaskRecord, read_mask

CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir")
_IMAGE_WORDS = re.compile(r"image|img|raw|still|frame|photo|original", re.IGNORECASE)
_MASK_WORDS = re.compile(r"mask|label|annot|truth|seg|(?<![a-z])gt", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"[_.-](mask|masks|label|labels|seg|segmentation|gt|l)$", re.IGNORECASE)
VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_CITYSCAPES_CLASSES = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,person,rider,"
    "car,truck,bus,train,motorcycle,bicycle"
)
_CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
_ADE_CLASSES = 150
_LEAST_PUBLISHED_NAMES = 8


@data_format("camvid", tasks=["segmentation"], looks_like="train/ and trainannot/", order=10)
def read_camvid(root: Path, config: SegDataConfig) -> MaskLayout | None:
    # The folders are enough: the lists beside them hold paths from another machine.
    found = {s: (listing.child(root, s), listing.child(root, f"{s}annot")) for s in listing.SPLIT_SPELLINGS}
    splits = {split: pair(images, masks) for split, (images, masks) in found.items() if images and masks}
    if not splits:
        return None
    return _own_classes(splits, CAMVID_CLASSES.split(), root, config) or MaskLayout(splits, CAMVID_CLASSES.split(), 11)


def _own_classes(
    splits: dict[str, list[MaskRecord]], published: list[str], root: Path, config: SegDataConfig
) -> MaskLayout | None:
    """People borrow a published layout. Its own tables list classes in other orders than its masks number them."""
    if config.reading == 1:
        return None
    layout = with_table(MaskLayout(splits), root, config)
    shared = {name.lower() for name in layout.class_names or ()} & set(published)
    is_own = layout.class_names and len(shared) < _LEAST_PUBLISHED_NAMES
    return layout if is_own or config.has_listed_colours or sampled_colours(layout)[1] else None


@data_format(
    "folders",
    tasks=["segmentation"],
    looks_like="images/ and masks/, with any train/ and val/",
    keys=["images"],
    order=50,
)
def read_folders(root: Path, config: SegDataConfig) -> MaskLayout | None:
    splits, refusal = {}, None
    try:
        splits = {} if config.images else paired_splits(root)
    except InputError as error:
        if config.reading == 1:
            raise
        refusal = error
    if splits and (config.reading == 1 or not has_better_masks(splits, root, config.format == "auto")):
        return with_table(MaskLayout(splits), root, config)
    if config.format == "auto" or not (splits or refusal or config.images):  # the formats that come later may fit
        return None
    if (layout := read_paired(root, config)) is None and refusal:
        raise refusal
    return layout


def paired_splits(root: Path) -> dict[str, list[MaskRecord]]:
    found: dict[str, tuple[Path | None, Path | None]] = {}
    for split in listing.SPLIT_SPELLINGS:  # train/images, or train beside train_labels
        named = [path for path in listing.subfolders(root) if _names_split(path, split, root)]
        if len(named) == 1 and listing.subfolders(named[0]):
            named = listing.subfolders(named[0])
        plain = next((path for path in named if path.name.lower() in listing.SPLIT_OF_WORD), None)
        images, masks = _images_and_masks(named)
        if images or (masks and plain):
            found[split] = (images or plain, masks)
    if not any(masks for _, masks in found.values()):
        found = {}
    if "train" not in found:  # images/train, or no splits
        others = [at for at in listing.subfolders(root) if not any(_names_split(at, split, root) for split in found)]
        images, masks = _images_and_masks(others)
        if images and masks and listing.find_images(masks):
            below = listing.split_folders(masks)
            by_split = {split: (path, below.get(split)) for split, path in listing.split_folders(images).items()}
            found |= by_split or {"train": (images, masks)}
    for split, (images, masks) in found.items():
        if not masks and split != "test":
            raise InputError(f"{images} has no folder of masks to go with it; add one, named masks.")
    return {split: pair(images, masks) for split, (images, masks) in found.items() if images and masks}


def _names_split(path: Path, split: str, root: Path) -> bool:
    words = re.findall("[a-z]+", path.name.lower())
    return listing.split_in_path(path, root) == split and bool(listing.SPLIT_OF_WORD.keys() & words)


def _images_and_masks(folders: list[Path]) -> tuple[Path | None, Path | None]:
    """By their usual names, or else by a word that only one of the folders has."""

    def pick(among: list[Path], names: tuple[str, ...], words: re.Pattern[str]) -> Path | None:
        usual = [path for name in names for path in among if path.name.lower() == name]
        worded = [path for path in among if words.search(path.name)]
        return usual[0] if usual else worded[0] if len(worded) == 1 else None

    masks = pick(folders, _MASK_FOLDERS, _MASK_WORDS)
    return pick([path for path in folders if path != masks], _IMAGE_FOLDERS, _IMAGE_WORDS), masks


def pair(image_folder: Path, mask_folder: Path, every_image: bool = True) -> list[MaskRecord]:
    images = listing.images_by_stem(image_folder)
    masks: dict[str, Path] = {}
    for name, path in listing.images_by_stem(mask_folder).items():
        owner = name if name in images else _MASK_SUFFIX.sub("", name)
        if masks.setdefault(owner, path) != path:
            fault(path, f"{masks[owner]} and {path.name} are masks of the same image; keep one.", masks[owner])
    if not images.keys() & masks.keys():
        raise InputError(f"No image in {image_folder} has a mask in {mask_folder}; give each mask its image's name.")
    return join(images, masks, every_image)


def join(images: dict[str, Path], masks: dict[str, Path], every_image: bool = True) -> list[MaskRecord]:
    warn("Left out, for want of a mask", [path for name, path in images.items() if every_image and name not in masks])
    warn("Left out, for want of an image", [path for name, path in masks.items() if name not in images])
    return [MaskRecord(name, images[name], masks[name]) for name in sorted(images.keys() & masks.keys())]


@data_format("voc", tasks=["segmentation"], looks_like="JPEGImages/ and SegmentationClass/", order=20)
def read_voc(root: Path, config: SegDataConfig) -> MaskLayout | None:
    """With or without SBD's augmented masks, and what labelling tools export in its shape."""
    for inner in ("VOCdevkit", "VOC2012"):
        root = listing.child(root, inner) or root
    image_folder = listing.child(root, "JPEGImages")
    plain, augmented = listing.child(root, "SegmentationClass"), listing.child(root, "SegmentationClassAug")
    if not image_folder or not (plain or augmented):
        return None
    images, masks = listing.images_by_stem(image_folder), dict[str, Path]()
    for folder in filter(None, (augmented, plain)):  # VOC's own masks are the finer ones
        masks |= listing.images_by_stem(folder)
    folder_of_lists = listing.child(listing.child(root, "ImageSets"), "Segmentation")
    lists = {
        split: listing.child(folder_of_lists, *(f"{word}.txt" for word in words))
        for split, words in listing.SPLIT_SPELLINGS.items()
    }
    listed = {split: _listed_names(path, images) for split, path in lists.items() if path}
    if augmented:
        lists["train"] = listing.child(folder_of_lists, "train_aug.txt", "trainaug.txt", "aug.txt")
        more = _listed_names(lists["train"], images) if lists["train"] else masks.keys() & images.keys()
        listed["train"] = sorted({*listed.get("train", []), *more} - {*listed.get("val", []), *listed.get("test", [])})
        assume(f"Training on {augmented.name} too, without the validation images that SBD also labels.")
    splits = {} if listed else {"train": join(images, masks, every_image=False)}  # most VOC images have no mask
    for split, wanted in listed.items():
        missing = [name for name in wanted if name not in images or name not in masks]
        if missing and not (split == "test" and missing == wanted):  # the official test images have no labels
            problem = f"lists {name_some(missing)}, without an image in {image_folder.name} and a mask"
            fault(lists[split], f"{lists[split]} {problem}; add the files or remove the lines.")
        splits[split] = [MaskRecord(one, images[one], masks[one]) for one in wanted if one in images and one in masks]
    used = {record.name for records in splits.values() for record in records}
    warn("Left out, as no list names them", [masks[name] for name in sorted((masks.keys() & images.keys()) - used)])
    sources = [path for path in lists.values() if path]
    layout = with_table(MaskLayout(splits, VOC_CLASSES.split(), sources=sources), root, config)
    if len(layout.sources) == len(sources) and config.classes == "auto":
        assume("The classes are Pascal VOC's; data.classes, or a classes.txt, names your own.")
    return layout


def _listed_names(path: Path, images: dict[str, Path]) -> list[str]:
    """A line is a name, or the paths of an image and its mask. The order of the lines does not matter."""
    names = set()
    for line in read_text(path).split("\n"):
        entry = unicodedata.normalize("NFC", line.strip().strip('"'))
        if entry and entry not in images and not entry.startswith("#"):
            first = PureWindowsPath(entry.split()[0])  # which reads both kinds of slash
            names.add(first.stem if first.suffix.lower() in listing.IMAGE_SUFFIXES else entry)
        elif entry in images:
            names.add(entry)
    return sorted(names)


@data_format("cityscapes", tasks=["segmentation"], looks_like="leftImg8bit/ and gtFine/", order=30)
def read_cityscapes(root: Path, config: SegDataConfig) -> MaskLayout | None:
    """With its 19 evaluated classes, unless the job or a table names others."""
    folders = [listing.split_folders(listing.child(root, name)) for name in ("leftImg8bit", "gtFine")]
    # The test masks hold no labels.
    found = {
        s: [listing.images_by_stem(of[s]) for of in folders] for s in ("train", "val") if all(s in of for of in folders)
    }

    def paired(*kinds: str) -> dict[str, list[MaskRecord]]:
        """Of two kinds of mask for an image, the later is taken."""
        return {
            split: join(
                _ending_in(images, "_leftImg8bit"),
                {name: path for kind in kinds for name, path in _ending_in(files, f"_gtFine_{kind}").items()},
            )
            for split, (images, files) in found.items()
        }

    if not found:
        return None
    names, splits = _CITYSCAPES_CLASSES.split(","), paired("labelTrainIds", "labelIds")
    published = MaskLayout(splits, names, decode=_cityscapes_classes)
    if config.reading == 1 or config.classes == names:
        return published
    trained = {split: [replace(one, mask=_train_ids(one.mask)) for one in of] for split, of in splits.items()}
    if own := _own_classes(trained, names, root, config):
        return own
    count = len(config.classes) if isinstance(config.classes, list) else config.classes
    if count == "auto":
        assume("The classes are Cityscapes' 19; with your own in data.classes, the masks' values are read as they are.")
        return published
    for chosen in (trained, splits) if count != len(names) else (trained,):
        with suppress(InputError):  # the scan names the file
            pairs = zip(MaskLayout(chosen).sample_evenly(5), published.sample_evenly(5), strict=True)
            stored = [(read_mask(one.mask), other) for one, other in pairs]
            fits = all(((values < count) | (values == 255)).all() for values, _ in stored)
            differs = count != len(names) or any(
                (v % 256 != _cityscapes_classes(other) % 256).any() for v, other in stored
            )
            if fits and differs:
                assume("data.classes fits the masks' own values, so they are not mapped as Cityscapes' label ids.")
                return MaskLayout(chosen)
    return published


def _train_ids(mask: Path) -> Path:
    other = mask.with_name(mask.name.replace("_labelIds", "_labelTrainIds"))
    return other if other.is_file() else mask


def _ending_in(files: dict[str, Path], ending: str) -> dict[str, Path]:
    return {name.removesuffix(ending): path for name, path in files.items() if name.endswith(ending)}


def _cityscapes_classes(record: MaskRecord) -> np.ndarray:
    values = read_mask(record.mask)
    if record.mask.stem.endswith("TrainIds"):
        return values
    if values.min() < 0 or values.max() > 255:
        raise InputError(f"{record.mask} has values beyond Cityscapes' label ids; export it again.")
    classes = np.full(256, IGNORED, np.int32)
    classes[_CITYSCAPES_IDS] = range(len(_CITYSCAPES_IDS))
    return classes[values]


@data_format("ade20k", tasks=["segmentation"], looks_like="images/ and annotations/, with files named ADE_*", order=40)
def read_ade20k(root: Path, config: SegDataConfig) -> MaskLayout | None:
    """Scene parsing, in which 0 is unlabelled and the 150 classes start at 1."""
    masks = listing.child(root, "annotations")
    if not masks or not (config.format == "ade20k" or next(listing.files_below(masks), masks).name.startswith("ADE_")):
        return None
    if not (splits := paired_splits(root)):
        return None
    names, sources = [f"class {number + 1}" for number in range(_ADE_CLASSES)], []
    if table := listing.child(root, "objectInfo150.txt") or listing.child(root.parent, "objectInfo150.txt"):
        sources.append(table)
        rows = (line.split("\t") for line in read_text(table).split("\n"))
        names = [row[-1].strip() for row in rows if row[0].strip().isdigit()]
        if len(names) != _ADE_CLASSES:
            raise InputError(f"{table} names {len(names)} classes, not {_ADE_CLASSES}; restore it.")
    assume("As in ADE20K, the mask value 0 is ignored, and 1 is the first class; data.format=folders keeps 0.")
    return MaskLayout(splits, names, decode=lambda record: read_mask(record.mask) - 1, sources=sources)
