"""Directories, globs, partitions and archives."""

import gzip
import zipfile
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import torch
from helpers import HOUSES, fit, join_notes, to_csv, write_text
from pytest import approx
from reader_helpers import HOUSES_CSV

from torchreg import InputError
from torchreg.io.readers.files import detect_format, list_data_files, open_decompressed


def test_partition_columns_are_inputs():
    frame = pd.DataFrame({"x": [1, 2, 3, 3, 4, 5], "y": [2, 4, 6, 16, 18, 20], "region": list("nnnsss")})
    frame.to_parquet("day=1", partition_cols=["region"])
    for data in ("day=1", "day=1/*/*.parquet"):
        assert fit(data, "y").coefficients == approx({"x": 2, "region[s]": 10})


def test_partition_column_type_is_inferred_from_all_partitions():
    pd.DataFrame({"code": list("11aa"), "y": [1, 1, 4, 4]}).to_parquet("d", partition_cols=["code"])
    assert fit("d", "y").coefficients == approx({"code[a]": 3})


def test_directory_reads_data_files_and_warns_about_others():
    Path("d/licensed").mkdir(parents=True)
    for name in ("hardware.csv", "licenses.csv", "_2020.csv", "licensed/x.csv"):
        write_text(to_csv(HOUSES[:100]), f"d/{name}")
    write_text("About.", "d/README.txt")
    write_text("", "d/archive.zip")
    result = fit("d", "price")
    assert result.to_dict()["rows"]["train"] == 400
    assert "Skipped 2 files in d as not data: 'README.txt', 'archive.zip'" in join_notes(result)


def test_column_only_in_later_files_or_lines_gives_a_warning(monkeypatch):
    write_text(to_csv(HOUSES[:100]), "1.csv")
    write_text(to_csv(HOUSES[100:].assign(garden=1)), "2.csv")
    assert "Left out 'garden': not in the first file" in join_notes(fit("*.csv", "price"))
    monkeypatch.setattr("torchreg.io.readers.json_lines.CHUNK_BYTES", 30)
    lines = '{"x": 1, "y": 2}\n{"x": 2, "y": 4}\n\n{"y": 6, "x": 3, "z": 0}\n'
    result = fit(write_text(lines, "t.jsonl"), "y")
    assert result.coefficients == approx({"x": 2})
    assert "Left out 'z'" in join_notes(result)


def test_archive_of_several_files_raises_input_error():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("train.csv", HOUSES_CSV)
        archive.writestr("test.csv", HOUSES_CSV)
    with pytest.raises(InputError, match=r"2 files: 'train\.csv', 'test\.csv'"):
        fit("t.zip", "price")


def test_archive_format_follows_the_member_name():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("rows.jsonl", '{"x": 1, "y": 2}\n{"x": 2, "y": 4}\n')
    assert fit("t.zip", "y").coefficients == approx({"x": 2})


LINE = pd.DataFrame({"x": [1, 2, 3], "y": [2, 4, 6]})


def test_parquet_directory_reads_the_files_that_pyarrow_reads():
    Path("a::b [1]*/licensed").mkdir(parents=True)
    Path("elsewhere").mkdir()
    Path("a::b [1]*/link").symlink_to(Path("elsewhere").absolute())
    for name in ("part-10.parquet", "part-2.parquet", "000000_0", "link/0.parquet", "_backup.parquet"):
        LINE.to_parquet(Path("a::b [1]*", name).absolute())
    files, warnings = list_data_files("a::b [1]*")
    assert [file.name for file in files] == ["000000_0", "0.parquet", "part-2.parquet", "part-10.parquet"]
    assert warnings == ["Skipped 1 file in a::b [1]* as not data: '_backup.parquet'."]


def test_parquet_file_does_not_change_which_other_files_are_read():
    Path("d").mkdir()
    for name in ("_2020.csv", "1.csv", "01.csv"):
        write_text(to_csv(LINE), f"d/{name}")
    for name in ("t.parquet", "t.parquet.bak"):
        LINE.to_parquet(f"d/{name}")
    assert [file.name for file in list_data_files("d")[0]] == ["01.csv", "1.csv", "_2020.csv", "t.parquet"]


def test_compressed_binary_format_raises_input_error():
    Path("t.npy.gz").write_bytes(gzip.compress(b"\x93NUMPY\1\0"))
    with pytest.raises(InputError, match=r"t\.npy\.gz is compressed.*Decompress it"):
        fit("t.npy.gz", "x0")


def test_directory_of_ignored_files_names_them_and_a_glob_reads_them():
    LINE.rename(columns={"x": "_x"}).to_parquet("d", partition_cols=["_x"])
    with pytest.raises(InputError, match=r"Skipped 3 files in d as not data: '_x=1/.* a glob can name them"):
        fit("d", "y")
    assert fit("d/*/*.parquet", "y").coefficients == approx({"_x": 2})


def test_truncated_file_in_a_parquet_directory_raises_input_error():
    LINE.to_parquet("d", partition_cols=["x"])
    Path("d/x=2/last.parquet").write_bytes(b"PAR")
    with pytest.raises(InputError, match=r"last\.parquet cannot be read as Parquet"):
        fit("d", "y")


@pytest.mark.parametrize("pattern", [".", "t", "t/data", "t/data/x=1", "t/**/*.parquet"])
@pytest.mark.parametrize(
    ("log", "name"), [("_delta_log/00000.json", "a Delta"), ("metadata/00001-9c.metadata.json", "an Iceberg")]
)
def test_delta_and_iceberg_tables_are_named_in_the_error(log, name, pattern):
    LINE.to_parquet("t/data", partition_cols=["x"])
    Path("t", log).parent.mkdir()
    Path("t", log).write_text("{}")
    with pytest.raises(InputError, match=f"t is {name} table, whose files may include deleted rows"):
        fit(pattern, "y")


@pytest.mark.parametrize("name", ["t.parquet.gzip", "t.parquet.gz", "part-00000"])
def test_parquet_is_detected_by_its_magic_number(name):
    LINE.to_parquet(name, compression="gzip")
    assert fit(name, "y").coefficients == approx({"x": 2})


def test_text_that_starts_with_parquet_magic_is_text():
    assert detect_format(Path(write_text("PAR1,y\n1,2\n", "light"))) == "text"


@pytest.mark.parametrize("name", ["t[1].csv.gz", "*.csv.gz", "zip::t.csv.GZ", "file:t.csv.gz", "~t.csv.gz"])
def test_file_name_is_never_a_url_or_a_glob(name):
    Path(name).write_bytes(gzip.compress(b"x,y"))
    with open_decompressed(Path(name)) as file:
        assert file.read() == b"x,y"


def test_zstd_is_read():
    zstd = pytest.importorskip("compression.zstd")
    Path("t.csv.zst").write_bytes(zstd.compress(to_csv(LINE).encode()))
    assert fit("t.csv.zst", "y").coefficients == approx({"x": 2})


def test_zstd_without_a_codec_names_the_package(monkeypatch):
    monkeypatch.delitem(fsspec.utils.compressions, "zst", raising=False)
    with pytest.raises(InputError, match=r"install backports\.zstd"):
        fit(write_text("", "t.csv.zst"), "y")


@pytest.mark.parametrize("is_pair", [False, True])
def test_complex_inputs_in_a_pt_file_raise_input_error(is_pair):
    x = torch.ones(4, 2, dtype=torch.complex64)
    torch.save((x, torch.ones(4)) if is_pair else x, "t.pt")
    with pytest.raises(InputError, match=r"t\.pt holds complex numbers"):
        fit("t.pt", None if is_pair else "x0")


def test_complex_inputs_in_batches_raise_input_error():
    with pytest.raises(InputError, match="real numbers"):
        fit([(torch.ones(4, 2, dtype=torch.complex64), torch.ones(4))], None)


def test_svmlight_among_other_formats_raises_input_error():
    write_text(to_csv(LINE), "t.csv")
    write_text("2 1:1\n", "t.svm")
    with pytest.raises(InputError, match=r"t\.svm is an svmlight file, unlike the others"):
        fit("t.*", "y")


def test_encoding_applies_to_json_lines():
    Path("t.jsonl").write_text('{"цена": 1, "y": 2}\n{"цена": 2, "y": 4}\n', "cp1251")
    assert fit("t.jsonl", "y", encoding="cp1251").coefficients == approx({"цена": 2})
