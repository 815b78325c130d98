"""Which layer holds each sector of a volume: a radix tree that shares every unchanged page with its parent's.

One update's new pages are stored together as a pack, named by its SHA-256, whose first page is the root. Every walk
takes a whole level at a time with numpy, so it costs what the change does, whatever the depth of the lineage.
`storage/formats/map_pack.py` says what a slot means.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from storage.errors import BrokenBlob
from storage.formats import map_pack
from storage.formats.map_pack import FAN, LOW_BITS, displacements, is_page
from storage.sectors import SECTOR, Numbers, from_runs, groups
from storage.store import BlobPin, Store

_CACHE_BYTES = 64 << 20
_MAX_DIGESTS = 1 << 16
"""About 13 MiB of them."""


@dataclass(frozen=True)
class Volume:
    """An immutable run of bytes. With no root it is all zeros."""

    size: int
    root: str | None = None
    displaced: bool = False
    """Whether its map may have displacements, which the first release cannot read."""


class Extents(NamedTuple):
    """Sorted, disjoint ranges of sectors. Range `i` belongs to `layers[owners[i]]`, where None is zeros."""

    starts: Numbers
    ends: Numbers
    owners: Numbers
    layers: list[str | None]
    displacements: Numbers
    """What to add to the numbers of each range's sectors to find them in its layer."""

    def by_sector(self, chosen: np.ndarray) -> tuple[Numbers, Numbers, Numbers]:
        """Every sector of the chosen ranges, the owner of each, and its number there."""
        starts, ends = self.starts[chosen], self.ends[chosen]
        sectors, lengths = from_runs(starts, ends), ends - starts
        sources = sectors + np.repeat(self.displacements[chosen], lengths)
        return sectors, np.repeat(self.owners[chosen], lengths), sources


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
        values = map_pack.leaves(self._number(changes.layers)[changes.owners], changes.displacements)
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
        displaced = volume.displaced or bool(changes.displacements.any())
        return Volume(volume.size, self._save(pin, np.concatenate(levels)), displaced)

    def diff(self, old: Volume, new: Volume, start: int = 0, end: int | None = None) -> Extents:
        """Where `new` differs from `old` between two sectors, and who holds those ranges in `new`."""
        end = new.size // SECTOR if end is None else end
        before, after, bases, found = self._root(old), self._root(new), np.zeros(1, np.int64), []
        for span in _spans(new):
            before, after, lows = self._open(before), self._open(after), _lows(bases, span)
            differs = (before != after) & (lows < end) & (lows + span > start)
            before, after, lows = before[differs], after[differs], lows[differs]
            deeper = is_page(before) | is_page(after)
            found.append(np.stack((lows, lows + span, after))[:, ~deeper])
            before, after, bases = before[deeper], after[deeper], lows[deeper]
            if not len(bases):
                break
        table = np.concatenate(found, axis=1)
        starts, ends, slots = table[:, np.argsort(table[0])]
        return self._extents(np.maximum(starts, start), np.minimum(ends, end), slots)

    def locate(self, volume: Volume, sectors: Numbers) -> Extents:
        """Who holds these sorted, distinct sectors, as a range for each."""
        slots, above = self._root(volume), np.zeros(len(sectors), np.int64)
        for span in _spans(volume):
            opens = np.diff(cells := sectors // span, prepend=-1) != 0
            slots, above = self._open(slots)[above[opens], cells[opens] % FAN], np.cumsum(opens) - 1
        if is_page(slots).any():
            raise BrokenBlob(str(volume.root), "is a map that is too deep for its volume")
        return self._extents(sectors, sectors + 1, slots)

    def walk(self, volume: Volume, seen: dict[str, np.ndarray]) -> Iterator[tuple[str, Numbers, int]]:
        """Each layer that a volume uses, with where its ranges start in it, and their length. One may come many times.

        `seen` collects, for each pack, the pages visited. Those are skipped, in later walks too.
        """
        slots, bases = self._root(volume), np.zeros(1, np.int64)
        for span in _spans(volume):
            fresh = np.zeros(len(slots), bool)
            for number, members in self._by_pack(slots >> 32):
                visited = seen.setdefault(str(self._digests[number]), np.zeros(len(self._pack(number)), np.int64))
                # A page counts as seen only at the same place, since an imported map may use it at another.
                pages, places = (slots[members] & LOW_BITS) - 1, bases[members] + span
                fresh[members], visited[pages] = visited[pages] != places, places
            rows, lows = self._open(slots[fresh]), _lows(bases[fresh], span)
            deeper = is_page(rows)
            leaves = lows[~deeper] + displacements(rows[~deeper])
            for number, members in groups(rows[~deeper] >> 32):
                if digest := self._digests[number]:
                    yield digest, leaves[members], span
            slots, bases = rows[deeper], lows[deeper]

    def introduced(self, old: Volume, new: Volume) -> set[str]:
        """The packs and layers that `new` uses where it differs from `old`. `new` may be malformed, but not `old`."""
        before, after, used = self._root(old), self._root(new), set()
        for _ in _spans(new):
            pages = after[is_page(after)]
            # In a tree a page has one parent. Otherwise a few pages could stand for billions of extents.
            if len(np.unique(pages)) != len(pages):
                raise BrokenBlob(str(new.root), "is a map that uses one page twice")
            used |= set(np.unique(after >> 32).tolist())
            deeper = (before != after) & (is_page(before) | is_page(after))
            before, after = self._open(before[deeper]), self._open(after[deeper])
            before, after = before[before != after], after[before != after]
        if is_page(after).any():
            raise BrokenBlob(str(new.root), "is a map that is too deep for its volume")
        used |= set(np.unique(after >> 32).tolist())
        return set() if old == new else {digest for number in used if (digest := self._digests[number])}

    def _extents(self, starts: Numbers, ends: Numbers, slots: Numbers) -> Extents:
        used, owners = np.unique(slots >> 32, return_inverse=True)
        return Extents(starts, ends, owners, [self._digests[number] for number in used], displacements(slots))

    def _root(self, volume: Volume) -> Numbers:
        return self._number([volume.root]) << 32 | (volume.root is not None)

    def _open(self, slots: Numbers) -> Numbers:
        """The page behind each slot. A slot with none stands for a page full of itself."""
        rows = np.repeat(slots[:, None], FAN, axis=1)
        pages = slots & LOW_BITS
        for number, members in self._by_pack(np.where(is_page(slots), slots >> 32, 0)):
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
        listed, rows = map_pack.parse(digest, self._store.read(digest))
        numbers = self._number([None, *listed])
        return self._remember(number, numbers[rows >> 32] << 32 | rows & LOW_BITS)

    def _save(self, pin: BlobPin, rows: Numbers) -> str:
        # Listed in order of digest, so that the bytes do not depend on what this process happened to read first.
        used = np.unique(rows >> 32)
        names = [self._digests[number] or "" for number in used.tolist()]
        listed = sorted(filter(None, names))
        position = {"": 0} | {name: at for at, name in enumerate(listed, 1)}
        blobs = np.array([position[name] for name in names], np.int64)[np.searchsorted(used, rows >> 32)]
        digest = pin.put([map_pack.encode(listed, blobs << 32 | rows & LOW_BITS)])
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
        if self._maps.numbered > _MAX_DIGESTS:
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


def _spans(volume: Volume) -> list[int]:
    """The sectors under one slot, at each level from the root down."""
    spans = [1]
    while spans[0] * FAN * SECTOR < volume.size:
        spans.insert(0, spans[0] * FAN)
    return spans


def _lows(bases: Numbers, span: int) -> Numbers:
    return bases[:, None] + np.arange(0, FAN * span, span)
