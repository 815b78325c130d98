"""Parsers meet damaged input, under caps on time and memory. Each may refuse it, but only with its own error."""

import gzip
import hashlib
import io
import tarfile
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from envd.connection import _parse
from envd.protocol import Deframer, Disconnected, frame, pack
from storage import archive
from storage.errors import BadFormat
from storage.formats import zfile
from storage.formats.byte_source import File
from storage.formats.lsmt import Layer, encode
from storage.oci import tars
from storage.oci.errors import ImageError
from storage.sectors import Delta, from_runs
from storage.store import BlobPin, Store

fuzzing = settings(max_examples=300, derandomize=True, deadline=10_000, suppress_health_check=list(HealthCheck))
EXTREMES = [bytes(8), b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\0\0\0\0\x80", b"\1"]


@st.composite
def damaged(draw, data, landmarks):
    """A few bytes changed, mostly just past the places where its structures begin, and perhaps cut short."""
    result = bytearray(data)
    near = st.builds(lambda at, past: (at + past) % len(data), st.sampled_from(landmarks), st.integers(0, 160))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(near | st.integers(0, len(data) - 1))
        new = draw(st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=8))
        result[at : at + len(new)] = new
    return bytes(result[: draw(st.just(len(data)) | st.just(len(data)) | st.integers(0, len(data)))])


@contextmanager
def within(mib):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mib << 20
    finally:
        tracemalloc.stop()


def wrapped(data):
    file, member = io.BytesIO(), tarfile.TarInfo("overlaybd.commit")
    member.size, member.pax_headers = len(data), {"size": str(len(data))}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
        tar.addfile(member, io.BytesIO(data))
    return file.getvalue()[: 1536 + len(data)]


def compressed(data, *how):
    zfile.write(file := io.BytesIO(), [data], *how)
    return file.getvalue()


DELTA = Delta(np.arange(0, 60, 3), np.random.default_rng(0).integers(0, 3, (20, 512), np.uint8))
OURS = b"".join(encode(1 << 20, DELTA))
THIRD_PARTY = OURS.replace(b"treesearch/1", b"someone else")
LSMT_PARTS, ZFILE_PARTS = [0, 4096 + 20 * 512, -4096], [0, 512, -560, -512]


def read_layer(folder, data):
    (folder / "layer").write_bytes(data)
    with within(64), suppress(BadFormat):
        layer = Layer(File(folder / "layer"))
        return layer.read(DELTA.sectors), layer.read(from_runs(layer.starts[:3], layer.ends[:3]))


@fuzzing
@given(
    damaged(OURS, LSMT_PARTS)
    | damaged(compressed(OURS), ZFILE_PARTS)
    | damaged(compressed(OURS, 3, "0" * 64), ZFILE_PARTS)
    | damaged(wrapped(OURS), [0, 124, 512, 1024])
)
def test_our_layers_read_right_or_not_at_all(tmp_path, data):
    read = read_layer(tmp_path, data)
    assert read is None or np.array_equal(read[0], DELTA.data)


@fuzzing
@given(damaged(THIRD_PARTY, LSMT_PARTS))
def test_third_party_layers(tmp_path, data):
    read = read_layer(tmp_path, data)
    assert read is None or read[0].shape == DELTA.data.shape


def tar_member(name, data):
    (member := tarfile.TarInfo(name)).size = len(data)
    return member.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512)


TREE = b"".join(
    tar_member(f"treesearch-1/{kind}/{hashlib.sha256(data).hexdigest()}", data)
    for kind, data in [("blobs", b"blob" * 200), ("notes", b"{}")]
) + bytes(1024)


@fuzzing
@given(damaged(TREE, [0, 124, 1536]).map(zstandard.compress) | damaged(zstandard.compress(TREE), [0]))
def test_tree_archives(tmp_path, data):
    (tmp_path / "archive").write_bytes(data)
    store = Store(tmp_path / "store")
    store.open_for_writing()
    with within(64), suppress(BadFormat), BlobPin(store) as lease:
        assert [*map(zstandard.decompress, archive.read(tmp_path / "archive", lease))] in ([], [b"{}"])


@fuzzing
@given(
    st.sampled_from([gzip.compress, zstandard.compress, bytes]), damaged(wrapped(b"file") + bytes(2048), [0, 512, 1024])
)
def test_image_archives(compress, data):
    with within(64), suppress(ImageError), tars.reading("it"):
        plain = b"".join(tars.decompressed(io.BytesIO(compress(data))))
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as tar:
            assert not any(".." in tars.rooted(member.name).split("/") for member in tars.members(tar))


@fuzzing
@given(damaged(frame(pack([1, 0, {"stdout": b"x" * 300, "entries": [[1, 2.0, None]] * 9}])), [0, 320]))
def test_frames(data):
    with within(16), suppress(Disconnected):
        assert all(isinstance(_parse(payload)[0], int) for payload in Deframer().feed(data))
