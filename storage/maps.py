"""Which layer holds each sector of a volume: a radix tree that shares every unchanged page with its parent's.

One update's new pages are stored together as a pack, named by its SHA-256, whose first page is the root. Every walk
takes a whole level at a time with numpy, so it costs what the change does, whatever the depth of the lineage.

A slot is `blob << 32 | page + 1`: a page of a pack. With its low half 0 it gives its whole range to a layer, and with
both halves 0 to zeros. In a file, `blob` counts from 1 in the pack's own list of digests, and 0 is the pack itself.
"""

import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from storage.errors import BrokenBlob
from storage.sectors import SECTOR, Numbers, from_runs, groups
from storage.store import BlobPin, Store

_FAN = 16
_MAGIC = b"tsmap/1\0"
_HEAD = struct.Struct("<8sQ")
_PAGE_BITS = (1 << 32) - 1
_CACHE_BYTES = 64 << 20
_MOST_DIGESTS = 1 << 16
"""About 13 MiB of them."""


@dataclass(frozen=True)
class Volume:
    """An immutable run of bytes. With no root it is all zeros."""

    size: int
    root: str | None = None


class Extents(NamedTuple):
    """Sorted, disjoint ranges of sectors. Range `i` belongs to `layers[owners[i]]`, where None is zeros."""

    starts: Numbers
    ends: Numbers
    owners: Numbers
    layers: list[str | None]

    def by_sector(self, chosen: np.ndarray) -> tuple[Numbers, Numbers]:
        """Every sector of the chosen ranges, and the owner of each."""
        starts, ends = self.starts[chosen], self.ends[chosen]
        return from_runs(starts, ends), np.repeat(self.owners[chosen], ends - starts)


class Maps:
    """Reads and writes maps through a cache. Take one from `MapCache` for each walk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._numbers: dict[str | None, int] = {None: 0}
        self._digests: list[str | None] = [None]
        self._packs: OrderedDict[int, Numbers] = OrderedDict()
        """Least recently used first."""
        self.cached_bytes = 0

    @property
    def numbered(self) -> int:
        return len(self._digests)

    def evict(self) -> None:
        """Not during a walk, which would then read its packs again at every level."""
        with self._lock:
            while self.cached_bytes > _CACHE_BYTES:
                self.cached_bytes -= self._packs.popitem(last=False)[1].nbytes

    def update(self, pin: BlobPin, volume: Volume, changes: Extents) -> Volume:
        """A volume like this one but for `changes`."""
        if not len(changes.starts):
            return volume
        values = self._number(changes.layers)[changes.owners] << 32
        starts = np.append(changes.starts, np.iinfo(np.int64).max)
        slots, bases, levels, pages = self._root(volume), np.zeros(1, np.int64), [], 1
        for span in _spans(volume):
            rows, lows = self._open(slots), _lows(bases, span)
            following = np.searchsorted(changes.ends, lows, "right")
            touched = starts[following] < lows + span
            extent = following[touched]
            whole = (starts[extent] <= lows[touched]) & (changes.ends[extent] >= lows[touched] + span)
            slots, bases = rows[touched][~whole], lows[touched][~whole]
            rows[touched] = np.where(whole, values[extent], pages + np.cumsum(~whole))
            levels.append(rows)
            pages += len(slots)
        return Volume(volume.size, self._save(pin, np.concatenate(levels)))

    def diff(self, old: Volume, new: Volume, start: int = 0, end: int | None = None) -> Extents:
        """Where `new` differs from `old` between two sectors, and who holds those ranges in `new`."""
        end = new.size // SECTOR if end is None else end
        before, after, bases, found = self._root(old), self._root(new), np.zeros(1, np.int64), []
        for span in _spans(new):
            before, after, lows = self._open(before), self._open(after), _lows(bases, span)
            differs = (before != after) & (lows < end) & (lows + span > start)
            before, after, lows = before[differs], after[differs], lows[differs]
            deeper = (before | after) & _PAGE_BITS != 0
            found.append(np.stack((lows, lows + span, after >> 32))[:, ~deeper])
            before, after, bases = before[deeper], after[deeper], lows[deeper]
            if not len(bases):
                break
        table = np.concatenate(found, axis=1)
        starts, ends, numbers = table[:, np.argsort(table[0])]
        used, owners = np.unique(numbers, return_inverse=True)
        return Extents(np.maximum(starts, start), np.minimum(ends, end), owners, [self._digests[n] for n in used])

    def walk(self, volume: Volume, seen: dict[str, np.ndarray]) -> Iterator[tuple[str, Numbers, int]]:
        """Each layer that a volume uses, with the starts and the length of its ranges. A layer may come many times.

        `seen` collects, for each pack, the pages visited. Those are skipped, in later walks too.
        """
        slots, bases = self._root(volume), np.zeros(1, np.int64)
        for span in _spans(volume):
            fresh = np.zeros(len(slots), bool)
            for number, members in self._by_pack(slots >> 32):
                visited = seen.setdefault(str(self._digests[number]), np.zeros(len(self._pack(number)), np.int64))
                # A page counts as seen only at the same place, since an imported map may use it at another.
                pages, places = (slots[members] & _PAGE_BITS) - 1, bases[members] + span
                fresh[members], visited[pages] = visited[pages] != places, places
            rows, lows = self._open(slots[fresh]), _lows(bases[fresh], span)
            deeper = rows & _PAGE_BITS != 0
            leaves = lows[~deeper]
            for number, members in groups(rows[~deeper] >> 32):
                if digest := self._digests[number]:
                    yield digest, leaves[members], span
            slots, bases = rows[deeper], lows[deeper]

    def introduced(self, old: Volume, new: Volume) -> set[str]:
        """The packs and layers that `new` uses where it differs from `old`. `new` may be malformed, but not `old`."""
        before, after, used = self._root(old), self._root(new), set()
        for _ in _spans(new):
            pages = after[after & _PAGE_BITS != 0]
            # In a tree a page has one parent. Otherwise a few pages could stand for billions of extents.
            if len(np.unique(pages)) != len(pages):
                raise BrokenBlob(str(new.root), "is a map that uses one page twice")
            used |= set(np.unique(after >> 32).tolist())
            deeper = (before != after) & ((before | after) & _PAGE_BITS != 0)
            before, after = self._open(before[deeper]), self._open(after[deeper])
            before, after = before[before != after], after[before != after]
        if (after & _PAGE_BITS).any():
            raise BrokenBlob(str(new.root), "is a map that is too deep for its volume")
        used |= set(np.unique(after >> 32).tolist())
        return set() if old == new else {digest for number in used if (digest := self._digests[number])}

    def _root(self, volume: Volume) -> Numbers:
        return self._number([volume.root]) << 32 | (volume.root is not None)

    def _open(self, slots: Numbers) -> Numbers:
        """The page behind each slot. A slot with none stands for a page full of itself."""
        rows = np.repeat(slots[:, None], _FAN, axis=1)
        pages = slots & _PAGE_BITS
        for number, members in self._by_pack(np.where(pages, slots >> 32, 0)):
            pack = self._pack(number)
            if pages[members].max() > len(pack):
                raise BrokenBlob(str(self._digests[number]), "lacks a page that a map expects in it")
            rows[members] = pack[pages[members] - 1]
        return rows

    def _by_pack(self, numbers: Numbers) -> list[tuple[int, Numbers]]:
        found = [(number, members) for number, members in groups(numbers) if number]
        self._store.prefetch(str(self._digests[number]) for number, _ in found if number not in self._packs)
        return found

    def _number(self, digests: Iterable[str | None]) -> Numbers:
        with self._lock:
            numbers = []
            for digest in digests:
                if digest not in self._numbers:
                    self._numbers[digest] = len(self._digests)
                    self._digests.append(digest)
                numbers.append(self._numbers[digest])
        return np.array(numbers, np.int64)

    def _pack(self, number: int) -> Numbers:
        with self._lock:
            if number in self._packs:
                self._packs.move_to_end(number)
                return self._packs[number]
        digest = str(self._digests[number])
        listed, rows = _parse(digest, self._store.read(digest))
        numbers = self._number([None, *listed])
        return self._remember(number, numbers[rows >> 32] << 32 | rows & _PAGE_BITS)

    def _save(self, pin: BlobPin, rows: Numbers) -> str:
        # Listed in order of digest, so that the bytes do not depend on what this process happened to read first.
        used = np.unique(rows >> 32)
        names = [self._digests[number] or "" for number in used.tolist()]
        listed = sorted(filter(None, names))
        position = {"": 0} | {name: at for at, name in enumerate(listed, 1)}
        blobs = np.array([position[name] for name in names], np.int64)[np.searchsorted(used, rows >> 32)]
        pages = (blobs << 32 | rows & _PAGE_BITS).astype("<i8").tobytes()
        digest = pin.put([_HEAD.pack(_MAGIC, len(listed)) + bytes.fromhex("".join(listed)) + pages])
        self._remember(int(self._number([digest])[0]), rows)
        return digest

    def _remember(self, number: int, rows: Numbers) -> Numbers:
        own = (rows != 0) & (rows >> 32 == 0)
        pack: Numbers = np.where(own, rows | number << 32, rows)
        with self._lock:
            if self._packs.setdefault(number, pack) is pack:
                self.cached_bytes += pack.nbytes
        return pack


class MapCache:
    """Slots hold numbers that only one `Maps` can decode, so the numbers are bounded by starting a new one."""

    def __init__(self, store: Store) -> None:
        self._store, self._maps = store, Maps(store)

    def get(self) -> Maps:
        if self._maps.numbered > _MOST_DIGESTS:
            self._maps = Maps(self._store)
        self._maps.evict()
        return self._maps

    def mark(self, volumes: Iterable[Volume], watched: set[str]) -> tuple[set[str], dict[str, list[Numbers]]]:
        """Every blob that the volumes need, and the starts and ends that they use of each `watched` layer."""
        seen: dict[str, np.ndarray] = {}
        layers: set[str] = set()
        ranges: dict[str, list[Numbers]] = defaultdict(list)
        for volume in volumes:
            for digest, starts, span in self.get().walk(volume, seen):
                layers.add(digest)
                if digest in watched:
                    ranges[digest].append(np.stack((starts, starts + span)))
        return layers | set(seen), ranges


def relisted(digest: str, pack: bytes, names: dict[str, str]) -> bytes:
    """A pack, with other names for some of the blobs that it lists."""
    listed, rows = _parse(digest, pack)
    return pack[: _HEAD.size] + bytes.fromhex("".join(names.get(name, name) for name in listed)) + rows.tobytes()


def listed_in(digest: str, pack: bytes) -> list[str]:
    return _parse(digest, pack)[0]


def _parse(digest: str, pack: bytes) -> tuple[list[str], Numbers]:
    if not pack.startswith(_MAGIC) or len(pack) < _HEAD.size:
        raise BrokenBlob(digest, "is not a map in a format that this version reads")
    count = _HEAD.unpack_from(pack)[1]
    pages_at = _HEAD.size + 32 * count
    if pages_at >= len(pack) or (len(pack) - pages_at) % (8 * _FAN):
        raise BrokenBlob(digest, "is a map that is cut short")
    rows = np.frombuffer(pack, "<i8", offset=pages_at).reshape(-1, _FAN)
    if rows.min() < 0 or rows.max() >> 32 > count:
        raise BrokenBlob(digest, "is a map that names a blob outside its list")
    return [pack[at : at + 32].hex() for at in range(_HEAD.size, pages_at, 32)], rows


def _spans(volume: Volume) -> list[int]:
    """The sectors under one slot, at each level from the root down."""
    spans = [1]
    while spans[0] * _FAN * SECTOR < volume.size:
        spans.insert(0, spans[0] * _FAN)
    return spans


def _lows(bases: Numbers, span: int) -> Numbers:
    return bases[:, None] + np.arange(0, _FAN * span, span)
