"""Delimited text: encodings, quoting, separators, comments and invalid rows."""

from pathlib import Path

import numpy as np
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, to_csv, write_text
from pytest import approx
from reader_helpers import HEADER, LINES, write_rows

from torchreg import InputError
from torchreg.io.parsing.separators import detect_separator
from torchreg.io.readers.text_stream import TextStream


def test_non_ascii_text_and_first_values_may_follow_the_first_chunk(small_blocks):
    rows = [f"{i},{'' if i < 1500 else i % 7},{'café' if i > 1900 else 'tea'},{i}" for i in range(2000)]
    result = fit(write_text("\n".join(["a,late,drink,y", *rows]), encoding="cp1252"), "y", l2=1)
    assert list(result.coefficients) == ["a", "late", "drink[café]", "drink[tea]"]


def test_quoted_line_breaks_do_not_end_a_row(small_blocks):
    frame = HOUSES.assign(city=HOUSES.city.replace("Oslo", 'Os\n"lo", Norway'))
    assert get_coefficients(fit(write_text(to_csv(frame)), "price")) == approx(get_coefficients(fit(HOUSES, "price")))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("12 kg,3,Oslo,2020-01-01,5", r"t\.csv, row 1402, column 'area': '12 kg'"),
        ("inf,3,Oslo,2020-01-01,5", r"row 1402, column 'area'.*infinite"),
        ("1,3,Oslo,2020-01-01,1e999", r"row 1402, column 'price'.*infinite"),
        ("1,-3,Oslo,2020-01-01,5", r"row 1402, column 'rooms'.*negative"),
        ("1,,Oslo,2020-01-01,5", r"row 1402, column 'rooms'.*missing"),
        ("1,3,Oslo,soon,5", r"row 1402, column 'sold': 'soon'"),
        ("1,3,Oslo,2020-01-01", r"row 1402: 4 cell"),
        ("1,3,Oslo,2020-01-01,5,6", r"row 1402: 6 cell"),
        ('1,3,"Oslo,2020-01-01,5', r"row 1402"),
    ],
)
def test_invalid_row_is_named_in_the_error(line, message, is_streamed, request):
    if is_streamed:
        request.getfixturevalue("small_blocks")
    with pytest.raises(InputError, match=message):
        fit(write_text("\n".join([HEADER, *LINES * 7, line, *LINES])), "price", weight="rooms")


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_blank_line_in_a_single_column_is_a_missing_cell(small_blocks, line_ending):
    result = fit({"a": [0, 4], "y": [0, 4]}, "y")
    assert result.predict(write_text(("a\n" + "1\n\n\n3\n" * 900 + "\n").replace("\n", line_ending))) == approx(
        [1, 2, 2, 3] * 900
    )


def test_valid_utf8_is_always_decoded_as_utf8():
    rng = np.random.default_rng(0)
    codes = [*range(0xA1, 0x500), *range(0x2010, 0x2028), *range(0x2190, 0x2300), *range(0x4E00, 0x4F00)]
    random_levels = ["".join(map(chr, rng.choice(codes, size))) for size in [1, 2, 5, 40] * 15]
    for level in ["Ñ", "−1 to 0", "é charset=windows-1252", *random_levels]:
        path = Path(write_text(f"{level},10\n!,0\n" * 5))
        assert b"".join(TextStream(path, None, chunk_bytes=2**16)) == path.read_bytes()
    assert get_coefficients(fit(write_text("a,y\n1,2\n2,4\n−3,−6\n"), "y")) == approx([2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_chunk_may_end_at_any_byte(encoding):
    text = "€ coût,y\n" + "€ “é”,1\n" * 5
    path = Path(write_text(text, encoding=encoding))
    for chunk_bytes in range(20, 44):
        assert b"".join(TextStream(path, None, chunk_bytes)).decode() == text


def test_other_code_pages_require_the_encoding_option():
    path = write_text("面积,y\n1,2\n2,4\n4,8\n", encoding="gbk")
    assert "Read t.csv as cp1252" in join_notes(fit(path, "y"))
    with pytest.raises(InputError, match=r"no column '面积'.*encoding"):
        fit(path, "面积")
    assert fit(path, "y", encoding="gbk").coefficients == approx({"面积": 2})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["x", "coût", "面积"])
def test_utf16_without_bom_is_detected(name, encoding):
    assert fit(write_text(f"{name},y\n1,2\n2,4\n4,8\n", encoding=encoding), "y").coefficients == approx({name: 2})


@pytest.mark.parametrize("text", ["y,c\n1,a\n2,café", "y,c\n1,„Fuß“\n2,«\xa0café\xa0»"])
def test_cp1252_may_end_with_an_accent_or_hold_utf8_sequences(text):
    assert list(TextStream(Path(write_text(text, encoding="cp1252")), None, 2**16)) == [f"{text}\n".encode()]


@pytest.mark.parametrize("chunk_bytes", [20, 2**16])
@pytest.mark.parametrize("index", [0, 10, 30])
def test_invalid_byte_in_utf8_is_named_in_any_row(index, chunk_bytes):
    rows = [b"1,tea\n"] * 10 + ["2,café\n".encode()] * 20
    rows.insert(index, b"3,th\xe9\n")
    Path("t.csv").write_bytes(b"".join([b"y,c\n", *rows]))
    with pytest.raises(InputError, match=f"row {index + 2} has bytes that are not utf-8"):
        list(TextStream(Path("t.csv"), None, chunk_bytes))


@pytest.mark.parametrize("chunk_bytes", [20, 2**16])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (("y,c\n" + "1,é\n" * 20 + "2,é").encode()[:-1], "bytes that are not utf-8"),
        (("y,c\n" + "1,é\n" * 20 + "2,é").encode("utf-16")[:-1], "bytes that are not utf-16"),
        (b"y,c\n" + b"1,a\n" * 20 + b"2,a\0b\n3,a\n", "a NUL character"),
        (b"y,c\n" + b"1,\xe9\n" * 20 + b"2,a\0b\n3,a\n", "a NUL character"),
    ],
    ids=["truncated utf-8", "truncated utf-16", "nul", "nul in cp1252"],
)
def test_invalid_bytes_are_named_with_their_row(content, problem, chunk_bytes):
    Path("t.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"t\.csv, row 22 has {problem}"):
        list(TextStream(Path("t.csv"), None, chunk_bytes))


def test_commas_that_pad_lines_are_not_cells():
    assert fit(write_rows("x;y;;,,, / 0,5;0;; / 1,5;3;;, / 2,5;6;;,,"), "y").coefficients == approx({"x": 3})
    assert fit(write_rows("x;y,, / 0,5;0, / 1,5;3, / 2,5;6,"), "y").coefficients == approx({"x": 3})


@pytest.mark.parametrize(
    "text",
    [
        "a,b,y\t\n1,0,2\t\n2,1,4\t\n",
        "a\t,b,y\n1\t,0,2\n2\t,1,4\n",
        "c,y\na;b,2\nc;d,4\n",
        "x,c,y\n1,a\tb,2\n2,c\td,4\n",
    ],
)
def test_comma_is_the_separator_although_cells_hold_other_marks(text):
    assert detect_separator(text) == ","


def test_spreadsheet_errors_are_missing_cells():
    result = fit(write_rows("x,y / 1,2 / #DIV/0!,9 / 2,4 / 7,#VALUE! / 4,8 / #REF!,1 / 5,10"), "y", missing="drop")
    assert (result.coefficients, result.to_dict()["rows"]["train"]) == (approx({"x": 2}), 4)


def test_tab_is_the_separator_although_cells_hold_commas():
    rows = [f"A,PC,R{index % 2}\t{0.5 + index % 2}" for index in range(6)]
    result = fit(write_text("\n".join(["freq,unit,geo\t2022", *rows]), "t.tsv"), "2022", header_row=1)
    assert result.coefficients == approx({"freq,unit,geo[A,PC,R1]": 1})
    assert fit(write_rows("a,b,\ty / 1,0,\t2 / 2,1,\t4 / 4,0,\t8 / 5,1,\t10"), "y").coefficients["a"] == approx(2)


def test_spaces_in_a_date_are_not_separators():
    rows = [f"01/{13 + day % 15}/2020 01:05 PM,{day % 15}" for day in range(30)]
    assert fit(write_text("\n".join(["when,kwh", *rows])), "kwh").coefficients == approx({"when": 1})


@pytest.mark.parametrize(
    ("rows", "options", "inputs"),
    [
        ("# of rooms,x,y / 1,1,2 / 2,2,5 / 5,3,6 / 2,4,9", {}, ["# of rooms", "x"]),
        ("# order,# beds,y / #1,1,2 / #2,2,5 / #1,3,6 / #2,4,9", {}, ["# beds", "# order[#2]"]),
        ("#tag,x,y / #a,1,2 / #a,2,5 / c,3,6 / c,4,9", {"header_row": 1}, ["x", "#tag[c]"]),
        ("#f00,1,2 / #f00,2,5 / red,3,6 / red,4,9", {"target": "x2"}, ["x1", "x0[red]"]),
    ],
)
def test_hash_sign_may_start_a_name_or_a_cell(rows, options, inputs):
    result = fit(write_rows(rows), **{"target": "y", **options})
    assert (list(result.coefficients), result.to_dict()["rows"]["train"]) == (inputs, 4)
    assert "Skipped" not in join_notes(result)
