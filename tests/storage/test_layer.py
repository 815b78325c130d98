import hashlib
import io
import os
import struct
import tarfile
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import zstandard

from storage.errors import BadFormat
from storage.formats import zfile
from storage.formats.byte_source import File
from storage.formats.lsmt import Layer, encode
from storage.formats.zfile import crc
from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin
from tests.storage.helpers import applied, random_delta

VECTORS = Path(os.environ.get("OVERLAYBD_VECTORS") or Path(__file__).parents[3] / "shared" / "vectors")
needs_vectors = pytest.mark.skipif(
    not (VECTORS.is_dir() or os.environ.get("OVERLAYBD_VECTORS")),
    reason=f"NOT CHECKED against layers that overlaybd wrote: put them in {VECTORS}, or set OVERLAYBD_VECTORS",
)


def opened(tmp_path, data):
    (tmp_path / "layer").write_bytes(data)
    return Layer(File(tmp_path / "layer"))


def read_by_the_book(data):
    """A second reader, which enforces what upstream's does and shares no code with ours."""
    assert data[:8] == data[-4096:-4088] == b"LSMT\0\1\2\0"
    assert struct.unpack_from("<IIQQ", data, 24) == (390, 7, 0, 0)
    length, flags, index_at, count, size = struct.unpack_from("<IIQQQ", data, len(data) - 4096 + 24)
    assert (length, flags) == (390, 6)
    disk, reached = bytearray(size), 0
    for first, second in struct.iter_unpack("<QQ", data[index_at : index_at + 16 * count]):
        offset, sectors, place, zeroed = first % 2**50, first >> 50, second % 2**55, second >> 55
        assert offset >= reached and sectors > 0 and zeroed < 2
        assert 8 <= place <= index_at // 512 - (0 if zeroed else sectors)
        reached = offset + sectors
        if not zeroed:
            disk[offset * 512 : reached * 512] = data[place * 512 : (place + sectors) * 512]
    return disk


def unzip_by_the_book(data):
    """The same for a ZFile with checksums. Returns its plain bytes."""
    for head, flags in (data[:512], (19, 27)), (data[-512:], (22,)):
        assert head[:28] == b"ZFile\0\1\0tuji.yyf@Alibaba" + struct.pack("<I", 96)
        assert struct.unpack_from("<Q", head, 32)[0] in flags
    assert struct.unpack_from("<I", data, 28)[0] == crc(data[:28] + bytes(4) + data[32:512])
    assert data[40:96] == data[-472:-416]
    table_at, count, size, table_crc, block, codec, dictionary, skip, checked = struct.unpack_from(
        "<QQQI4xIBxB5xIB", data, 40
    )
    assert block in (4096, 8192, 16384, 32768) and (count, dictionary, skip, checked) == (-(-size // block), 0, 0, 1)
    assert table_at + 4 * count == len(data) - 512 and crc(data[table_at:-512]) == table_crc
    lengths, group = struct.unpack_from(f"<{count}I", data, table_at), 65536 // block
    # Upstream keeps the offsets within each group of blocks in 16 bits, and reads a block into 64 KiB.
    assert all(sum(lengths[first : first + group - 1]) < 65535 for first in range(0, count, group))
    assert all(4 < length <= 65536 for length in lengths) and 512 + sum(lengths) == table_at
    plain, at = bytearray(), 512
    for length in lengths:
        stored, expected, at = data[at : at + length - 4], min(block, size - len(plain)), at + length
        assert struct.unpack_from("<I", data, at - 4)[0] == crc(stored, 100007)
        decompress = {1: lz4.block.decompress, 2: zstandard.decompress}[codec]
        plain += (piece := decompress(stored, block))
        assert len(piece) == expected
    return plain


@pytest.mark.parametrize("seed", range(30))
def test_a_layer_holds_its_delta(tmp_path, seed):
    rng = np.random.default_rng(seed)
    total = int(rng.choice([1, 700, 40000]))
    delta = random_delta(rng, total)
    data = b"".join(encode(total * SECTOR, delta))
    assert read_by_the_book(data) == applied(bytes(total * SECTOR), delta)
    some = rng.random(len(delta.sectors)) < 0.4
    assert np.array_equal(opened(tmp_path, data).read(delta.sectors[some]), delta.data[some])


def test_the_bytes_of_a_layer_never_change():
    delta = Delta(np.array([3, 4, 9]), np.array([[1] * SECTOR, [0] * SECTOR, [2] * SECTOR], np.uint8))
    assert (
        hashlib.sha256(b"".join(encode(1 << 20, delta))).hexdigest()
        == "82a99377ee07ed390e0cc54e47eb69951fdbe5aeb3caaee469b2ef38033a8e6c"
    )


def test_any_flipped_bit_or_cut_is_noticed(tmp_path):
    rng = np.random.default_rng(0)
    delta = Delta(np.arange(0, 600, 2), rng.integers(0, 256, (300, SECTOR), np.uint8))
    data = b"".join(encode(1 << 20, delta))
    tail = len(data) - 4096
    for at in [*range(0, 160, 3), *range(tail - 100, tail + 200), *rng.integers(len(data), size=200)]:
        for damaged in (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :], data[:at]):
            with pytest.raises(BadFormat):
                opened(tmp_path, damaged).read(delta.sectors)


def test_zfile_checksums():
    assert (crc(b"123456789"), crc(b"123456789", 100007)) == (0x58E3FA20, 0x3C9BD4E0)


@pytest.mark.parametrize("level", [None, 3])
@pytest.mark.parametrize("seed", range(5))
def test_a_compressed_layer_keeps_the_rules_of_upstreams_reader(tmp_path, level, seed):
    rng = np.random.default_rng(seed)
    delta = random_delta(rng, 4000)
    delta.data[: len(delta.data) // 2] &= 1  # The blocks of the other half grow.
    plain = b"".join(encode(4000 * SECTOR, delta))
    zfile.write(file := io.BytesIO(), [plain], level, hashlib.sha256(plain).hexdigest() if level else "")
    assert unzip_by_the_book(file.getvalue()) == plain
    some = rng.random(len(delta.sectors)) < 0.1
    assert np.array_equal(opened(tmp_path, file.getvalue()).read(delta.sectors[some]), delta.data[some])


@needs_vectors
def test_upstreams_own_zfile_keeps_those_rules():
    with tarfile.open(VECTORS / "hello-world.layer.tar") as archive:
        assert len(unzip_by_the_book(archive.extractfile("overlaybd.commit").read())) == 71528448


@needs_vectors
@pytest.mark.parametrize(
    ("name", "digest", "blocks", "plain", "index_at", "entries", "padding", "zeroed", "first_mib"),
    [
        ("ext4_64.tar.gz", "c3a417552a6cf9ff", 132309, 541937664, 541798400, 8323, 125, 8209, "7afc8295bdfac4e6"),
        ("hello-world.layer.tar", "022231c3f1af70e0", 17463, 71528448, 71512064, 515, 253, 0, "f1812ab378ea5eef"),
    ],
)
def test_upstream_layers(volumes, name, digest, blocks, plain, index_at, entries, padding, zeroed, first_mib):
    data = (VECTORS / name).read_bytes()
    if name.endswith(".gz"):
        with tarfile.open(VECTORS / name) as archive:
            data = archive.extractfile(next(member for member in archive if member.isfile())).read()
    pin = BlobPin(volumes.store)
    stored = pin.put([data])
    layer = volumes.store.use_layer(stored, lambda layer: layer)
    assert stored.startswith(digest)
    assert (layer.plain.blocks, layer.plain.size, layer.index_at, layer.size) == (blocks, plain, index_at, 64 << 30)
    assert (len(layer.starts), layer.entries - len(layer.starts), layer.zeroed.sum()) == (entries, padding, zeroed)
    volume = volumes.stack(pin, Volume(layer.size), stored)
    assert hashlib.sha256(volumes.read(volume, 0, 2048)).hexdigest().startswith(first_mib)
