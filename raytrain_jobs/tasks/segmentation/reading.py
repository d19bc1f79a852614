"""From a folder to records whose masks can be decoded, and to the values that those hold."""

import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.data.images import Header, as_stored, read_header
from raytrain_jobs.data.parts import Part
from raytrain_jobs.data.rasters import Tile, in_tiles
from raytrain_jobs.data.registry import Entry, formats_of, read_data
from raytrain_jobs.data.scan import image_headers, sample_key, scan
from raytrain_jobs.data.shapes import ShapeLabels
from raytrain_jobs.data.shards.records import sample_evenly
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.data.validation import assume, checking, fault
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation import masks
from raytrain_jobs.tasks.segmentation.class_tables import sampled_colours
from raytrain_jobs.tasks.segmentation.classes import Pixels
from raytrain_jobs.tasks.segmentation.config import SegDataConfig, SegmentationJob
from raytrain_jobs.tasks.segmentation.drawing import from_shapes
from raytrain_jobs.tasks.segmentation.formats.paired import read_paired
from raytrain_jobs.tasks.segmentation.masks import COLOUR_TABLES, MaskLayout, MaskRecord

_MASKS_LOOKED_AT = 20


def read_masks(job: SegmentationJob, root: Path) -> MaskLayout:
    config = job.data
    if config.masks:  # it overrules whatever layout `init` has written down
        format, found = formats_of("segmentation")["paired"], read_paired(root, config)
    else:
        format, found = read_data("segmentation", job, root, MaskLayout, _own_record)  # type: ignore[assignment]
    if isinstance(found, ShapeLabels):
        format.refuse_unused(config, ["images", "labels", "columns", "tile", "annotator", "unknown_colors"])
        return replace(from_shapes(found, config), format=format.name, encoding="shapes")
    layout = found if isinstance(found, MaskLayout) else MaskLayout(found or {})
    is_in_shards = "columns" in format.keys
    _mention_inverted(layout)
    if config.tile and not is_in_shards:
        layout = in_tiles(layout, config.root, config.tile, lambda one: [one.image, one.mask, *one.more], _window)
    if config.reading > 1:
        layout = _with_encoding(layout, config)
        layout = layout if is_in_shards else _in_slices(layout, config)
    records = (one for of in layout.splits.values() for one in of)
    if layout.encoding != "values" and not is_in_shards and any(one.more for one in records):
        raise InputError("Several masks of an image can be joined only if they are grey; choose one with data.masks.")
    unused = [
        "images",
        "labels",
        "columns",
        *["tile"] * is_in_shards,
        "annotator",
        "categories",
        *["unknown_colors"] * (layout.encoding not in ("table", "colours")),
    ]
    format.refuse_unused(config, unused)
    return replace(layout, format=format.name if layout.format == "auto" else layout.format)


def _mention_inverted(layout: MaskLayout) -> None:
    """tifffile saves boolean arrays so, and ImageJ its binary masks."""
    for record in () if layout.is_lazy else layout.sample_evenly(1):
        with suppress(InputError):  # the scan names the file
            if is_tiff(record.mask) and tiff_info(record.mask).inverted_from:
                problem = (
                    f"In {record.mask.name}, 0 stands for white, and masks are read as they look: black is class 0"
                )
                assume(f"{problem}. If that swaps your classes, save them as PNG, or with photometric='minisblack'.")


def _own_record(name: str, folder: Path, entry: Entry) -> MaskRecord:
    return MaskRecord(name, folder / entry["image"], folder / entry["mask"])


def _window(record: MaskRecord, tile: Tile) -> MaskRecord:
    name, more = f"{record.name}/{tile.window}", tuple(map(tile.of, record.more))
    return replace(record, name=name, image=tile.of(record.image), mask=tile.of(record.mask), more=more)


def _with_encoding(layout: MaskLayout, config: SegDataConfig) -> MaskLayout:
    if layout.decode is not MaskLayout.decode or not (records := layout.sample_evenly(_MASKS_LOOKED_AT)):
        return layout
    if config.mask_values == "alpha" or (config.mask_values == "auto" and _are_in_alpha(records)):
        return replace(layout, class_names=None, decode=_alpha, depends_on="alpha", encoding="alpha")
    if config.has_listed_colours or (config.mask_values == "auto" and sampled_colours(layout)[1]):
        return replace(layout, class_names=None, decode=_colours, depends_on="colours", encoding="colours")
    if config.mask_values in ("binary", "nonzero") and sampled_colours(layout)[1]:
        return replace(layout, decode=_brightest, depends_on="brightest", encoding="colours")
    with suppress(InputError):  # the scan names the file
        # Tools also write a no-data value of 0 by default, which is the background all the same.
        if is_tiff(first := records[0].mask) and 1 < (nodata := tiff_info(first).nodata or 0) < 2**31:
            return replace(layout, ignore=int(nodata))
    return layout


def _alpha(record: MaskRecord) -> np.ndarray:
    return masks.read_alpha(record.mask, record.page)


def _colours(record: MaskRecord) -> np.ndarray:
    return masks.read_colours(record.mask, record.page)


def _brightest(record: MaskRecord) -> np.ndarray:
    """Red on black is as much a foreground as white."""
    colours = _colours(record)
    return np.max([colours >> shift & 255 for shift in (0, 8, 16)], axis=0)


def _are_in_alpha(records: list[MaskRecord]) -> bool:
    """Whether transparency is all that tells the pixels of these masks apart, or all but one paint colour."""
    painted, everywhere, is_transparent = set[int](), set[int](), False
    for record in records:
        with suppress(InputError):
            if masks.mode_of(record.mask) not in ("RGBA", "LA"):
                return False
            colours, alpha = _colours(record), _alpha(record)
            painted.update(np.unique(colours[alpha == 255]).tolist())
            everywhere.update(np.unique(colours).tolist())
            is_transparent |= alpha.min() < 255
            if len(painted) > 1:
                return False
    return is_transparent and (len(everywhere) == 1 or not all(map(masks.is_grey, painted)))


def _in_slices(layout: MaskLayout, config: SegDataConfig) -> MaskLayout:
    """A record for each page, where the mask is a stack."""
    records = [one for of in layout.splits.values() for one in of if one.mask.suffix.lower() in (".tif", ".tiff")]
    records = [one for one in records if not isinstance(one.mask, Part) and config.pages != "first"]
    if config.stream and config.pages == "auto":  # a stack that this sample misses is a fault when it is loaded
        some = image_headers(config.root, [one.mask for one in sample_evenly(records, _MASKS_LOOKED_AT)])
        records = records if any(header and header.pages * header.bands > 1 for header in some) else []
    headers = image_headers(config.root, [one.mask for one in records])
    pages = {}
    for record, header in zip(records, headers, strict=True):
        with checking(record.mask, record.image):
            if header and (count := header.pages if header.pages > 1 else _bands_as_slices(record, header, config)):
                pages[record.mask] = count
    if not pages:
        return layout
    if config.pages == "channels":
        problem = f"data.pages is channels, but the mask {next(iter(pages))} has several pages"
        raise InputError(f"{problem}; save it as one page of class numbers, or set data.pages to slices or first.")

    def slices(record: MaskRecord) -> list[MaskRecord]:
        numbers = range(pages.get(record.mask, 0))
        return [replace(record, name=f"{record.name}/{page:04d}", page=page) for page in numbers] or [record]

    splits = {split: [one for record in of for one in slices(record)] for split, of in layout.splits.items()}
    return replace(layout, splits=splits)


def _bands_as_slices(record: MaskRecord, mask: Header, config: SegDataConfig) -> int:
    """Told nothing else, tifffile writes a stack's slices as channels."""
    if mask.bands == 1 or (mask.bands == 3 and mask.dtype != "uint8") or masks.mode_of(record.mask) != "I":
        return 0
    image = read_header(record.image)
    if (image.bands, image.pages) == (mask.bands, 1) and (mask.bands > 4 or config.pages == "slices"):
        return mask.bands
    fix = "save it as one band of class numbers, or if they are slices of the image's, set data.pages=slices"
    raise InputError(f"{record.mask} has {mask.bands} bands, perhaps one for each class; {fix}.")


def mask_values(record: MaskRecord, layout: MaskLayout, config: SegDataConfig, size: tuple[int, ...]) -> np.ndarray:
    """`size` is the image's, as it is read."""
    return _fitted(layout.decode(record), record, layout, config, size)


def _fitted(
    values: np.ndarray, record: MaskRecord, layout: MaskLayout, config: SegDataConfig, size: tuple[int, ...]
) -> np.ndarray:
    if config.exif == "ignore" and layout.encoding != "shapes":
        values = as_stored(values, read_header(record.mask).orientation)
    if values.shape == size:
        return values
    fix = "make them the same size"
    if values.shape == size[::-1] and read_header(record.image).orientation > 4:
        fix = f"set data.exif={'apply' if config.exif == 'ignore' else 'ignore'} if all masks are like that, or {fix}"
    raise InputError(
        f"{record.mask} is {values.shape[1]} x {values.shape[0]}, but {record.image.name} is {size[1]} x {size[0]} "
        f"(after any EXIF rotation); {fix}."
    )


@dataclass(frozen=True)
class ScannedMasks:
    values: Pixels
    checksums: list[int]
    headers: list[Header | None]
    """Of the images."""


def scan_masks(config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord]) -> ScannedMasks:
    def measure(record: MaskRecord) -> list[Any]:
        header, is_plain = read_header(record.image), layout.decode is MaskLayout.decode and not record.more
        if record.page is not None and (pages := read_header(record.mask).pages) != header.pages:
            problem = f"{record.mask} has {pages} pages, and {record.image.name} has {header.pages}"
            raise InputError(f"{problem}; give them as many, or set data.pages=first.")
        values, palette = (
            masks.read_mask_and_palette(record.mask, record.page) if is_plain else (layout.decode(record), b"")
        )
        values = _fitted(values, record, layout, config, header.size(config.exif))
        counts = masks.count_values(values)
        colours = [[i, int.from_bytes(palette[3 * i : 3 * i + 3])] for i, _ in counts if 0 <= 3 * i < len(palette)]
        return [counts, colours, zlib.crc32(np.ascontiguousarray(values, np.int32).data), header]

    scope = (config.root, layout.format, layout.depends_on, config.exif == "ignore", config.reading)
    measured = scan(
        "Reading masks", scope, records, measure, lambda one: [one.mask, *one.more, one.image], lambda one: one.page
    )
    found = [one or [[], [], 0, None] for one in measured]
    _check_palettes(records, [one[1] for one in found])
    headers = {tuple(one[3]): Header(*one[3]) for one in found if one[3]}  # most are the same
    return ScannedMasks(
        [Counter(dict(one[0])) for one in found],
        [one[2] for one in found],
        [headers[tuple(one[3])] if one[3] else None for one in found],
    )


def _check_palettes(records: list[MaskRecord], palettes: list[list[list[int]]]) -> None:
    """GIF writers and PNG optimisers renumber a palette, which leaves the picture and changes the classes."""
    uses = Counter((index, colour) for palette in palettes for index, colour in palette)
    index_of = {colour: index for (index, colour), _ in reversed(uses.most_common())}
    if len(uses) == len({index for index, _ in uses}):  # one palette, even if it has a colour twice
        return
    for record, palette in zip(records, palettes, strict=True):
        if moved := [(index, colour) for index, colour in palette if index_of[colour] != index]:
            (index, colour), fix = moved[0], f"save all with one palette, or list the colours in {COLOUR_TABLES[0]}"
            problem = f"has the colour #{colour:06x} at palette index {index}, and other masks at {index_of[colour]}"
            fault(record.mask, f"{record.mask} {problem}; {fix}.", sample_key(record.image, record.page))
