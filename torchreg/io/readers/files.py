"""Resolve a path, directory or glob to files, detect their formats, and decompress them."""

import glob
import itertools
import re
import zipfile
from contextlib import AbstractContextManager
from io import BufferedReader
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from torchreg.errors import InputError, format_count, format_names, suggest_name
from torchreg.io.columns import translate_read_errors

FORMATS = {
    "text": (".csv", ".tsv", ".txt", ".dat", ".data", ".tab"),
    "json lines": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "npy": (".npy",),
    "arrays": (".npz", ".safetensors", ".pt", ".pth"),
    "svmlight": (".svm", ".svmlight", ".libsvm"),
}
UNSUPPORTED_FORMATS = {  # keyed by their description in the error message
    "an ARFF file": (".arff",),
    "a Stata file": (".dta",),
    "an SPSS file": (".sav",),
    "a SAS file": (".sas7bdat", ".xpt"),
    "an R file": (".rds", ".rda", ".rdata"),
    "a MATLAB file": (".mat",),
    "an HDF5 file": (".h5", ".hdf5"),
    "a pickle": (".pkl", ".pickle"),
    "a tar archive": (".tar", ".tgz"),
}
_FORMAT_BY_SUFFIX = {key: name for name, suffixes in (FORMATS | UNSUPPORTED_FORMATS).items() for key in suffixes}
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
_PARQUET_MAGIC = b"PAR1\x15"  # the last byte starts a Thrift header, and tells it from a CSV column named PAR1
_PARQUET_SUFFIXES = ("", ".parq", ".gzip", ".snappy")  # that a directory's Parquet files may also have, unlike .bak
_TABLE_LOGS = {"a Delta": "_delta_log", "an Iceberg": "metadata/[v0-9]*.metadata.json"}  # globs in the table's root


def open_decompressed(path: Path) -> AbstractContextManager[BufferedReader | zipfile.ZipExtFile]:
    """Open the local file `path`, decompressed as its suffix says. A .zip archive must hold exactly one file."""
    if path.suffix.lower() not in _COMPRESSED_SUFFIXES:
        return path.open("rb")
    if path.suffix.lower() == ".zip":  # fsspec would read the first member and ignore the others
        return _open_zip_member(path)
    import fsspec  # `fsspec.open` would parse the path as a URL, a glob or a chain of protocols

    file = fsspec.core.OpenFile(fsspec.filesystem("file"), str(path.absolute()), compression="infer")
    if file.compression is None:
        raise InputError(f"This Python has no codec for {path}. Decompress it or, for zstd, install backports.zstd.")
    return file


def _open_zip_member(path: Path) -> zipfile.ZipExtFile:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{path} holds {format_count(len(names), 'file')}: {format_names(names)}. Extract it.")
        return cast(zipfile.ZipExtFile, archive.open(names[0]))


def detect_format(path: Path) -> str:
    """Return a key of FORMATS or UNSUPPORTED_FORMATS, from the suffix, Parquet's magic number, or the inner name."""
    if named_format := _FORMAT_BY_SUFFIX.get(path.suffix.lower()):
        return named_format
    if _has_parquet_magic(path):
        return "parquet"
    name = path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name
    if path.suffix.lower() == ".zip":
        with translate_read_errors(str(path), "a zip archive"), _open_zip_member(path) as member:
            name = member.name
    inner_format = _FORMAT_BY_SUFFIX.get(Path(name).suffix.lower(), "text")
    if inner_format in FORMATS and inner_format not in ("text", "json lines", "svmlight"):
        raise InputError(f"{path} is compressed, which only a text format may be. Decompress it.")
    return inner_format


def _has_parquet_magic(path: Path) -> bool:
    with translate_read_errors(str(path), "a table"), path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def list_data_files(pattern: str) -> tuple[list[Path], list[str]]:
    """Return the files of a path, directory or glob in natural order (part-2 before part-10), and any warnings."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path], []
    if path.exists() and not path.is_dir():
        raise InputError(f"{pattern} is not a regular file. Save the data to a file first.")
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    candidates = [file for file in matches if file.is_file()]
    files = [file for file in candidates if not path.is_dir() or _is_data_file(file, path)]
    if parquet_files := [file for file in files if detect_format(file) == "parquet"]:
        _validate_no_table_log(parquet_files)
        if path.is_dir():
            files = [*{*files}.difference(parquet_files).union(_list_dataset_files(path))]
    skipped = sorted(str(file.relative_to(path)) for file in set(candidates).difference(files))
    warning = f"Skipped {format_count(len(skipped), 'file')} in {pattern} as not data: {format_names(skipped)}."
    if not files:
        siblings = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = "It holds no data files." if path.is_dir() else suggest_name(path.name, siblings) or "Check the path."
        hint = f"{warning} A path or a glob can name them." if skipped else hint.strip()
        raise InputError(f"There is no data at {pattern}. {hint}")
    files.sort()  # the next key does not order part-1 and part-01
    files.sort(key=lambda file: [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))])
    return files, [warning] if skipped else []


def _list_dataset_files(directory: Path) -> list[Path]:
    """Return the data files that pyarrow reads from `directory`: no component of their paths starts with _ or ."""
    from pyarrow import dataset, schema

    root = directory.resolve()  # pyarrow never parses an absolute path as a URI
    names = dataset.dataset(root, schema([])).files  # given a schema, it opens no file
    files = (directory / Path(name).relative_to(root) for name in names)
    return [file for file in files if _is_data_file(file, directory)]


def _validate_no_table_log(files: list[Path]) -> None:
    """Raise InputError if any directory above one of `files` is the root of a table in `_TABLE_LOGS`."""
    parents = {parent.resolve() for parent in {file.parent for file in files}}
    for directory in sorted(parents.union(*(parent.parents for parent in parents))):
        for name, log_pattern in _TABLE_LOGS.items():
            if any(directory.glob(log_pattern)):
                raise InputError(
                    f"{directory} is {name} table, whose files may include deleted rows. "
                    "Export its current rows to Parquet, or load it with polars and pass the frame."
                )


def parse_partition_values(file: Path, pattern: str) -> dict[str, str | None]:
    """Return the values of Hive partition directories, such as region=north, below the fixed prefix of `pattern`."""
    path = Path(pattern).expanduser()
    prefix = path.parts if path.exists() else [*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts)]
    pairs = (map(unquote, part.split("=", 1)) for part in file.parts[len(prefix) : -1] if "=" in part)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def _is_data_file(path: Path, directory: Path) -> bool:
    """Exclude from `directory` hidden files, spreadsheet lock files, directories such as _temporary, and READMEs."""
    file = path.relative_to(directory)
    suffix = (Path(file.stem) if file.suffix.lower() in _COMPRESSED_SUFFIXES else file).suffix.lower()
    return (
        suffix not in (".json", *FORMATS["arrays"])  # in a directory, these are usually metadata and models
        and not any(part.startswith((".", "~$")) for part in file.parts)
        and not any(part.startswith("_") and "=" not in part for part in file.parts[:-1])
        and file.stem.lower() not in ("readme", "read me", "read_me", "license", "licence")
        and (_FORMAT_BY_SUFFIX.get(suffix) in FORMATS or (suffix in _PARQUET_SUFFIXES and _has_parquet_magic(path)))
    )
