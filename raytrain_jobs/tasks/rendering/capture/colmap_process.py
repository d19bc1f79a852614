"""Solves the poses of FOLDER/images into FOLDER/sparse/0, and prints its progress as lines of JSON.

It is a program of its own, since pycolmap takes over the signals of its process, and ends that on an internal error.
"""

import json
import sys
from itertools import combinations, count
from pathlib import Path

import pycolmap

_FEATURE_SIDE, _FEATURES = 1024, 4096
_NEIGHBOURS = (1, 2, 3, 4, 6, 9)
_KEY_FRAMES = 18


def _report(doing: str, done: int, total: int) -> None:
    print(json.dumps([doing, done, total]), flush=True)


def pairs_of(images: int, is_video: bool) -> list[tuple[int, int]]:
    """A video's frames meet their neighbours, and a few meet each other to close its loops."""
    if not is_video:
        return list(combinations(range(images), 2))
    near = {(first, first + gap) for gap in _NEIGHBOURS for first in range(images - gap)}
    return sorted(near | {*combinations(range(0, images, max(1, min(8, images // _KEY_FRAMES))), 2)})


def solve(folder: Path, is_video: bool, is_one_lens: bool, threads: int) -> None:
    images, scratch = folder / "images", folder / "scratch"
    names, database = sorted(path.name for path in images.iterdir()), scratch / "database.db"
    pycolmap.Database.open(database).close()
    pycolmap.import_images(database, images, pycolmap.CameraMode.SINGLE if is_one_lens else pycolmap.CameraMode.AUTO)

    extraction = pycolmap.FeatureExtractionOptions(max_image_size=_FEATURE_SIDE, num_threads=threads)
    extraction.sift.max_num_features = _FEATURES
    for start in range(0, len(names), step := 4 * threads):
        _report("Finding features", start, len(names))
        pycolmap.extract_features(database, images, names[start : start + step], extraction_options=extraction)

    pairs, listed = pairs_of(len(names), is_video), scratch / "pairs.txt"
    matching = pycolmap.FeatureMatchingOptions(num_threads=threads)
    for start in range(0, len(pairs), step := max(100, len(pairs) // 20)):
        _report("Matching images", start, len(pairs))
        listed.write_text("".join(f"{names[a]} {names[b]}\n" for a, b in pairs[start : start + step]), "utf-8")
        pycolmap.match_image_pairs(database, matching, pycolmap.ImportedPairingOptions(match_list_path=listed))

    # Whole adjustments are most of the time, and half as many place the same images.
    options = pycolmap.IncrementalPipelineOptions(num_threads=threads, random_seed=0, min_model_size=3)
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.3
    placed = count(3)
    _report("Placing images", 0, len(names))
    models = pycolmap.incremental_mapping(
        database,
        images,
        scratch,
        options,
        next_image_callback=lambda: _report("Placing images", min(next(placed), len(names) - 1), len(names)),
    )
    _report("Placing images", len(names), len(names))
    best = max(models.values(), key=lambda model: model.num_reg_images(), default=None)
    if best:
        (folder / "sparse/0").mkdir(parents=True)
        best.write(folder / "sparse/0")
    figures = (
        (best.num_reg_images(), best.num_points3D(), best.compute_mean_reprojection_error()) if best else (0, 0, 0)
    )
    (scratch / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    solve(Path(sys.argv[1]), *json.loads(sys.argv[2]))
