"""Solves the poses of FOLDER/images into FOLDER/sparse/0, and prints its progress as lines of JSON.

It is a program of its own, since pycolmap takes over the signals of its process, and ends that on an internal error.
"""

import json
import sys
from itertools import combinations, count
from pathlib import Path

import numpy as np
import pycolmap

from raytrain_jobs.tasks.rendering.capture.pairs import Pair, key_frame_pairs, loop_pairs, neighbour_pairs

_FEATURE_SIDE, _FEATURES = 1024, 4096


def _report(doing: str, done: int, total: int) -> None:
    print(json.dumps([doing, done, total]), flush=True)


class _Solver:
    def __init__(self, folder: Path, threads: int) -> None:
        self._images, self._scratch, self._threads = folder / "images", folder / "scratch", threads
        self.names, self._database = sorted(path.name for path in self._images.iterdir()), self._scratch / "database.db"

    def find_features(self, is_one_lens: bool) -> None:
        pycolmap.Database.open(self._database).close()
        mode = pycolmap.CameraMode.SINGLE if is_one_lens else pycolmap.CameraMode.AUTO
        pycolmap.import_images(self._database, self._images, mode)
        options = pycolmap.FeatureExtractionOptions(max_image_size=_FEATURE_SIDE, num_threads=self._threads)
        options.sift.max_num_features = _FEATURES
        for start in range(0, len(self.names), step := 4 * self._threads):
            _report("Finding features", start, len(self.names))
            some = self.names[start : start + step]
            pycolmap.extract_features(self._database, self._images, some, extraction_options=options)
        _report("Finding features", len(self.names), len(self.names))

    def match(self, pairs: list[Pair], doing: str) -> None:
        listed, options = self._scratch / "pairs.txt", pycolmap.FeatureMatchingOptions(num_threads=self._threads)
        for start in range(0, len(pairs), step := max(100, len(pairs) // 20)):
            _report(doing, start, len(pairs))
            lines = (f"{self.names[first]} {self.names[second]}\n" for first, second in pairs[start : start + step])
            listed.write_text("".join(lines), "utf-8")
            pycolmap.match_image_pairs(self._database, options, pycolmap.ImportedPairingOptions(match_list_path=listed))
        _report(doing, len(pairs), len(pairs))

    def place(self, doing: str) -> pycolmap.Reconstruction:
        """The model with the most images, which may be none."""
        options = pycolmap.IncrementalPipelineOptions(num_threads=self._threads, random_seed=0, min_model_size=3)
        options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.3  # whole adjustments are most of the time
        placed, total = count(3), len(self.names)

        def tell() -> None:
            _report(doing, min(next(placed), total - 1), total)

        paths = self._database, self._images, self._scratch
        models = pycolmap.incremental_mapping(*paths, options, next_image_callback=tell).values()
        _report(doing, total, total)
        return max(models, key=lambda model: model.num_reg_images(), default=pycolmap.Reconstruction())


def _place_video(solver: _Solver) -> pycolmap.Reconstruction:
    """Neighbours alone come first. Matched at will, the two sides of a symmetric thing are taken for one."""
    total = len(solver.names)
    solver.match(neighbour_pairs(total), "Matching frames")
    first = solver.place("Placing frames")
    if first.num_reg_images() < 0.9 * total:  # a cut or a jerk has broken the chain
        pairs = key_frame_pairs(total)
    else:
        images = [first.images[key] for key in first.reg_image_ids()]
        poses = np.array([(image.projection_center(), image.viewing_direction()) for image in images])
        pairs = loop_pairs([solver.names.index(image.name) for image in images], poses[:, 0], poses[:, 1])
    if not pairs:
        return first
    solver.match(pairs, "Closing loops")
    return max([solver.place("Placing frames again"), first], key=lambda model: model.num_reg_images())


def solve(folder: Path, is_video: bool, is_one_lens: bool, threads: int) -> None:
    (solver := _Solver(folder, threads)).find_features(is_one_lens)
    if is_video:
        model = _place_video(solver)
    else:
        solver.match([*combinations(range(len(solver.names)), 2)], "Matching images")
        model = solver.place("Placing images")
    (folder / "sparse/0").mkdir(parents=True)
    model.write(folder / "sparse/0")
    figures = model.num_reg_images(), model.num_points3D(), model.compute_mean_reprojection_error()
    (folder / "scratch/figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    solve(Path(sys.argv[1]), *json.loads(sys.argv[2]))
