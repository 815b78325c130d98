"""Samples as JSON Lines or Parquet."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

from treesearch.errors import InvalidRequest
from treesearch.local_files import Destination, atomic_write
from treesearch.samples.rows import Sample

Write = Callable[[list[Sample]], object]


@contextmanager
def sample_writer(to: Destination, format: str | None) -> Iterator[Write]:
    named = os.fspath(to) if isinstance(to, str | os.PathLike) else ""
    format = (format or ("parquet" if named.lower().endswith(".parquet") else "jsonl")).lower()
    if format not in ("jsonl", "parquet"):
        raise InvalidRequest(f"samples are written as jsonl or parquet, not {format!r}")
    with (
        atomic_write(to) if isinstance(to, str | os.PathLike) else nullcontext(to) as file,
        _parquet(file) if format == "parquet" else _json_lines(file) as write,
    ):
        yield write


@contextmanager
def _json_lines(file: IO[bytes]) -> Iterator[Write]:
    yield lambda rows: file.write("".join(f"{json.dumps(row, separators=(',', ':'))}\n" for row in rows).encode())


@contextmanager
def _parquet(file: IO[bytes]) -> Iterator[Write]:
    try:
        import pyarrow as arrow
        from pyarrow import parquet
    except ImportError:
        raise InvalidRequest("Parquet needs pyarrow; run `pip install '.[parquet]'` in the checkout") from None
    ids, numbers, text = arrow.list_(arrow.int64()), arrow.list_(arrow.float64()), arrow.string()
    columns = {"prompt_ids": ids, "response_ids": ids, "response_mask": ids, "logprobs": numbers, "advantages": numbers}
    columns |= {"nodes": arrow.list_(text), "reward": arrow.float64(), "ending": text, "tree": text, "leaf": text}
    with parquet.ParquetWriter(file, schema := arrow.schema(columns), compression="zstd") as writer:
        yield lambda rows: rows and writer.write_table(arrow.Table.from_pylist(rows, schema))
