"""Pairs images with their label files by what their paths share."""

import re
import unicodedata
from collections import Counter
from itertools import product
from pathlib import Path

from raytrain_jobs.data.listing import SPLIT_OF_WORD

_WORDS, _LETTERS_OR_DIGITS = re.compile(r"[^\W_]+"), re.compile(r"\d+|[^\W\d_]+")
_LEAST_SHARE_OF_A_MARKER = 0.3
_Key = tuple[str, ...]


def pair_by_name(images: list[Path], labels: list[Path], root: Path) -> dict[Path, Path]:
    """As `site 3/img_007.jpg` goes with `site 3/gt/7_mask.png`. What fits several files stays without a partner."""
    sides, best = (images, labels), dict[Path, Path]()
    names = [[_name(path, root) for path in side] for side in sides]
    for with_folders, pattern in product((True, False), (_WORDS, _LETTERS_OR_DIGITS)):
        words = [[_words(name if with_folders else name.rpartition("/")[2], pattern) for name in of] for of in names]
        of_images, of_labels = _by_key(words[0], words[1]), _by_key(words[1], words[0])
        pairs = {
            images[number]: labels[of_labels[key]]
            for key, number in of_images.items()
            if key in of_labels and _may_share_a_split(names[0][number], names[1][of_labels[key]])
        }
        best = max(best, pairs, key=len)
        if len(best) == min(map(len, sides)):
            break
    return best


def _name(path: Path, root: Path) -> str:
    return unicodedata.normalize("NFC", "/".join([*path.parts[len(root.parts) : -1], path.stem])).lower()


def _words(name: str, pattern: re.Pattern[str]) -> list[str]:
    found = [SPLIT_OF_WORD.get(word, word) for word in pattern.findall(name)]
    return found if pattern is _WORDS else [word.lstrip("0") or "0" for word in found]


def _by_key(own: list[list[str]], others: list[list[str]]) -> dict[_Key, int]:
    """Without the markers of this side, such as `mask`: the words that many have here, and none there."""
    theirs, uses = set().union(*others), Counter(word for words in own for word in set(words))
    least = min(len(own), max(2, _LEAST_SHARE_OF_A_MARKER * len(own)))
    markers = {word for word, count in uses.items() if count >= least and word not in theirs}
    # A word may stand in both the folder and the name; a number may well count two things.
    keys = [
        tuple(
            word for at, word in enumerate(words) if word not in markers and (word.isdigit() or word not in words[:at])
        )
        for words in own
    ]
    owners = Counter(keys)
    return {
        key: number for number, key in enumerate(keys) if owners[key] == 1 and (key or len(own) == len(others) == 1)
    }


def _may_share_a_split(*names: str) -> bool:
    splits = [{SPLIT_OF_WORD.get(word) for word in _LETTERS_OR_DIGITS.findall(name)} - {None} for name in names]
    return not all(splits) or bool(splits[0] & splits[1])
