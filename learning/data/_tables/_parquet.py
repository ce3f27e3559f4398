"""Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from fedjax_core._util._optional import require

from .._options import Options
from .._readers._files import check_not_empty, check_unpacked
from ._arrays import is_image
from ._batch import Batch, arrow, counted_from
from ._frames import without_index

_BATCH_BYTES = 128 << 20
_IMAGE_ROWS = 256  # Encoded images say nothing of their size.


def parquet_batches(path: Path, options: Options) -> Iterator[Batch]:
    pa, parquet, done, unpacked = arrow()[0], require("pyarrow.parquet", "data"), 0, 0
    check_not_empty(path)
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
            # Runs of one value take almost no room, so the values are counted too.
            size = sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks)
            check_unpacked(path, size)
            rows = max(_BATCH_BYTES * file.metadata.num_rows // max(size, 1), 1)
            if any(map(is_image, file.schema_arrow.types)):
                rows = min(rows, _IMAGE_ROWS)
            for part in file.iter_batches(min(rows, max(file.metadata.num_rows, 1))):
                check_unpacked(path, unpacked := unpacked + part.nbytes)
                table = without_index(pa.table(part), options)
                yield Batch(table, path, counted_from(done))
                done += len(part)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The system's own, such as a refused permission.
            raise
        raise ValueError(f"{path} is truncated, damaged or not Parquet: {error}") from None
