"""svmlight files: each line has a target, then index:value for each non-zero cell."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from torchreg.errors import InputError
from torchreg.io.readers.matrix import MatrixSource
from torchreg.io.readers.text_stream import NumberedLines, TextStream

MAX_INDEX = 20_000_000


def read_svmlight(paths: list[Path], label: str, encoding: str | None = None) -> MatrixSource:
    """Concatenate the files into one CSR matrix. Column `x7` is index 7, whether the indices start at 0 or at 1."""
    chunks = [
        _parse_lines(lines, path) for path in paths for lines in TextStream(path, encoding, 2**23).iter_line_chunks()
    ]
    if not sum(len(chunk[0]) for chunk in chunks):
        raise InputError(f"{label} is empty. Give a line for each observation.")
    targets, lengths, indices, values = map(np.concatenate, zip(*chunks, strict=True))
    shape = (len(targets), int(indices.max(initial=0)) + 1)
    return MatrixSource.from_array(csr_array((values, indices, np.append(0, lengths.cumsum())), shape), label, targets)


def _parse_lines(lines: NumberedLines, path: Path) -> list[np.ndarray]:
    """Return the target and the entry count of each row, then the column index and the value of each entry."""
    tokens = pl.col("text").cast(pl.String).str.replace_all(r"#.*|\bqid:[^\s#]+", "").str.extract_all(r"\S+")
    rows = pl.DataFrame({"row": list(lines), "text": list(lines.values())}).select("row", tokens=tokens)
    rows = rows.filter(pl.col("tokens").list.len() > 0)
    targets = rows.select("row", token=pl.col("tokens").list.first())
    targets = targets.with_columns(value=pl.col("token").cast(pl.Float64, strict=False))
    pair = pl.col("token").str.splitn(":", 2).struct
    cells = rows.select("row", token=pl.col("tokens").list.slice(1)).explode("token").drop_nulls()
    cells = cells.with_columns(index=pair[0], value=pair[1])
    cells = cells.cast({"index": pl.UInt32, "value": pl.Float64}, strict=False)
    is_valid = (
        (pl.col("index") <= MAX_INDEX) & pl.col("value").is_finite() & pl.struct("row", "index").is_first_distinct()
    )
    for invalid in (targets.filter(pl.col("value").is_null()), cells.filter(~is_valid.fill_null(False))):
        if len(invalid):
            raise InputError(
                f"{path}, row {invalid['row'][0]}: {invalid['token'][0]!r} is invalid. A line is a target, "
                f"then index:value pairs with indices up to {MAX_INDEX:,}, each at most once."
            )
    lengths = rows["tokens"].list.len().cast(pl.Int64) - 1
    return [series.to_numpy() for series in (targets["value"], lengths, cells["index"].cast(pl.Int32), cells["value"])]
