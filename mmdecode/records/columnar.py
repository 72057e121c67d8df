"""Parquet files, and the Arrow files of `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError
from mmdecode.records.fields import Record

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"  # how each begins
_ROWS = 64  # held at once, with their images


def read_columnar(path: Path, source: str, magic: bytes) -> Iterator[Record]:
    import pyarrow

    try:
        rows = (row for batch in _batches(path, magic) for row in batch.to_pylist())
        yield from (Record(row, source, number) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise MMDecodeError(f"{source} is damaged or cut short: {error}") from None


def _batches(path: Path, magic: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if magic.startswith(PARQUET):
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(batch_size=_ROWS)
        return
    with path.open("rb") as stream:
        if magic.startswith(ARROW_FILE):
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        for batch in batches:
            batch.validate(full=True)  # offsets are otherwise trusted, and a bad one crashes the process
            yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))
