"""The samples of many shards as a sequence, which reads a block only when one of its samples is asked for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.listing import name_below, split_in_path
from raytrain_jobs.data.parts import Part
from raytrain_jobs.data.scan import scan
from raytrain_jobs.data.shards.shard import Labels, Shard
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import InputError, name_some

R = TypeVar("R")
KEYS = ("labels", "columns")
"""The optional keys of `data` that shards read."""
_BLOCKS_SAMPLED = 4


class Run(NamedTuple):
    """Consecutive rows."""

    shard: Shard
    rows: range

    def in_blocks(self) -> Iterator["Run"]:
        start, stop, shard = self.rows.start, self.rows.stop, self.shard
        inner = shard.starts[shard.block_of(start) + 1 : shard.block_of(stop - 1) + 1]
        return (Run(shard, range(*ends)) for ends in pairwise([start, *inner, stop]) if ends[0] < ends[1])


class ShardRecords(Sequence[R]):
    """It takes memory for each shard, and none for a sample."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = [run for run in runs if run.rows]
        self._starts = [0, *accumulate(len(run.rows) for run in self.runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> R:  # type: ignore[override]
        shard, row = self.locate(index)
        image, label = shard.parts(row, shard.row(row))
        return shard.labels.record(shard.sample_name(row), image, label, shard.labels.read(label))

    def locate(self, index: int) -> tuple[Shard, int]:
        index = range(len(self))[index]
        shard, rows = self.runs[number := bisect_right(self._starts, index) - 1]
        return shard, rows[index - self._starts[number]]

    @cached_property
    def block_sizes(self) -> list[int]:
        return [len(part.rows) for run in self.runs for part in run.in_blocks()]

    def block_file(self, index: int) -> Path:
        """It stands for the sample's files, which only reading the block can name."""
        shard, row = self.locate(index)
        return Part.of(shard.path, "block", 0, bytes, shard.piece(shard.block_of(row)))

    def counts(self) -> dict[str, int]:
        counts: dict[str, int] = defaultdict(int)
        for shard, rows in self.runs:
            counts[shard.name] += len(rows)
        return dict(counts)

    def parted(self, taken: Mapping[str, range]) -> tuple[Self, Self]:
        """The rest, and these of each shard's samples."""
        rest, chosen, seen = [], [], defaultdict[str, int](int)
        for shard, rows in self.runs:
            start, stop = (max(0, end - seen[shard.name]) for end in (taken[shard.name].start, taken[shard.name].stop))
            rest += [Run(shard, rows[:start]), Run(shard, rows[stop:])]
            chosen.append(Run(shard, rows[start:stop]))
            seen[shard.name] += len(rows)
        return type(self)(rest), type(self)(chosen)

    def without(self, names: Collection[str]) -> Self:
        left_out, runs = defaultdict[str, list[int]](list), []
        for name, _, row in (name.rpartition("/") for name in names):
            left_out[name] += [int(row)] if row.isdecimal() else []
        for shard, rows in self.runs:
            gaps = [rows.start - 1, *sorted(row for row in left_out[shard.name] if row in rows), rows.stop]
            runs += [Run(shard, range(before + 1, after)) for before, after in pairwise(gaps)]
        return type(self)(runs)

    def sample_evenly(self, count: int) -> list[R]:
        """From a few blocks all over, since each costs a read."""
        found, blocks = [], min(count, _BLOCKS_SAMPLED)
        spots = (number * len(self) // blocks for number in range(blocks))
        for index in sorted({spot + step for spot in spots for step in range(count // blocks)}):
            if index < len(self):
                shard, row = self.locate(index)
                with checking(shard.path, shard.sample_name(row)):
                    found.append(self[index])
        return found

    def listed(self, config: ImageDataSection) -> list[R]:
        """All that have no fault. It reads every block, unless that has been scanned."""
        parts, found = [part for run in self.runs for part in run.in_blocks()], []
        blocks = [(shard, shard.block_of(rows.start)) for shard, rows in parts]
        scope = (config.root, config.columns, {shard.labels.kind for shard, _ in blocks}, *config.also_read)
        scanned = scan(
            "Reading shards", scope, blocks, _describe, lambda one: [one[0].path], lambda one: one[1], spoils_file=True
        )
        for (shard, rows), (_, block), described in zip(parts, blocks, scanned, strict=True):
            for row in rows if described else ():
                members, content = described[row - shard.starts[block]]
                with checking(shard.path, name := shard.sample_name(row)):
                    found.append(shard.labels.record(name, *shard.parts(row, members), content))
        return found


def _describe(block: tuple[Shard, int]) -> list[Any]:
    shard, number = block

    def row_and_labels(row: int) -> list[Any]:
        try:
            return [members := shard.row(row), shard.labels.read(shard.parts(row, members)[1])]
        except InputError as error:
            return [str(error), None]

    shard.row(shard.starts[number])  # a block that cannot be read is no sample's fault
    return [row_and_labels(row) for row in range(*shard.starts[number : number + 2])]


class ShardNames(Sequence[str]):
    def __init__(self, records: ShardRecords) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        shard, row = self._records.locate(index)
        return shard.sample_name(row)

    @property
    def in_brief(self) -> list[str]:
        """What a run stores in place of every name."""
        return [f"{shard.sample_name(rows[0])} to {rows[-1]:06d}" for shard, rows in self._records.runs]


def read_shards(
    kind: type[Shard], files: Sequence[Path], root: Path, labels: Labels[R], config: ImageDataSection
) -> dict[str, Sequence[R]]:
    """By split. Streamed data stays in `ShardRecords`."""
    indices = scan(
        "Indexing shards",
        (config.root, labels.kind, config.columns, *config.also_read),
        files,
        lambda path: kind.index(path, labels, config.columns),
        lambda path: [path],
        is_index=True,
        spoils_file=True,
    )
    runs, known = defaultdict(list), {path: index for path, index in zip(files, indices, strict=True) if index}
    for path, index in known.items():
        shard = kind(path, name_below(path.with_suffix(""), root), index["blocks"], labels, index["columns"])
        runs[split_in_path(path, root)].append(Run(shard, range(shard.starts[-1])))
    warn("Shards without a sample", [path for path, index in known.items() if not any(b[0] for b in index["blocks"])])
    if passed_over := sorted({name for index in known.values() for name in index["passed_over"]}):
        assume(f"Passed over in the shards: {name_some(passed_over, 12)}; data.columns takes others.")
    for name in sorted({name for index in known.values() for name in index.get("folders", ())}):
        assume(f"Folders named {name} in the shards are passed over; to read them, set data.also_read=[{name!r}].")
    taken = {index["columns"][1] for index in known.values() if index["columns"] and not config.columns}
    for name in sorted(name for name in taken if name.lower() not in labels.names):
        assume(f"The column {name} is taken for the {labels.kind}, as no other could be; data.columns chooses.")
    splits = {split: ShardRecords[R](of) for split, of in runs.items()} or {"train": ShardRecords[R]([])}
    return {split: records if config.stream else records.listed(config) for split, records in splits.items()}


def sample_evenly(records: Sequence[R], count: int) -> list[R]:
    """About `count`, from all over."""
    if isinstance(records, ShardRecords):
        return records.sample_evenly(count)
    return list(records[:: max(1, -(-len(records) // count))])


def listed(records: Sequence[R], config: ImageDataSection) -> list[R]:
    return records.listed(config) if isinstance(records, ShardRecords) else list(records)


def block_sizes(records: Sequence[Any]) -> list[int] | None:
    """None for records that are not from shards."""
    if isinstance(records, ShardRecords):
        return records.block_sizes
    if any(getattr(record.image, "block", None) is None for record in records):
        return None
    return [len(list(run)) for _, run in groupby(records, lambda record: (record.image.whole, record.image.block))]
