"""Reading delimited text, JSON, Parquet and workbooks, and decoding text."""

import csv
import io
import json
import logging
import random

import openpyxl
import polars as pl
import pytest

from cois_lightning.data.resolver.tables import make_matcher, read_image_table
from cois_lightning.errors import UserError
from cois_lightning.storage.table_reader import delimited
from cois_lightning.storage.text import escape_surrogates, read_text, restore_surrogates
from tests.helpers.seeds import make_seed_params


@pytest.fixture
def read_table(tmp_path):
    """A function that reads a table beside a.jpg to d.jpg, after writing `content` unless None."""
    for stem in "abcd":
        (tmp_path / f"{stem}.jpg").touch()

    def write_and_read_table(content, file_name="posts.csv", encoding=None):
        path = tmp_path / file_name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_image_table(path, make_matcher(tmp_path), None, encoding, has_labels=False)

    return write_and_read_table


def list_rows(table):
    """Return the header and the rows of `table` as lists of strings."""
    return [table.columns, *(list(cells) for _, cells in table.iter_rows())]


def generate_rows(rng, alphabet):
    """Return a random header with an image column, and rows of random text from `alphabet`."""
    header = rng.sample(["image", "text", "id", "x y", "note"], rng.randint(2, 5))
    if "image" not in header:
        header[0] = "image"
    rows = [header]
    for _ in range(rng.randint(1, 12)):
        cells = {name: "".join(rng.choices(alphabet, k=rng.randrange(7))) for name in header}
        cells["image"] = f"{rng.choice('abcd')}.jpg"
        rows.append(list(cells.values()))
    return rows


@pytest.mark.parametrize("seed", make_seed_params(150))
def test_random_csv_round_trips_with_line_numbers(read_table, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(delimited, "_BLOCK_LENGTH", rng.choice([16, 100, 2**22]))
    alphabet = [*" ,;|\"'\n\t=#é😀a\ufeff", "\r\n", "b.jpg"]
    if seed % 5 == 0:
        alphabet.append("\r")
    rows = generate_rows(rng, alphabet)
    buffer = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(buffer, delimiter=rng.choice(",;"), quoting=quoting)
    line_numbers = []
    for row in rows:
        written_lines = io.StringIO(buffer.getvalue(), newline="").readlines()
        line_numbers.append(len(written_lines) + 1)
        writer.writerow(row)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    table = read_table(buffer.getvalue().encode(encoding))
    assert list_rows(table) == rows
    assert [line_number for line_number, _ in table.iter_rows()] == line_numbers[1:]


@pytest.mark.parametrize("seed", make_seed_params(60))
def test_quotes_in_unquoted_tsv_are_literal(read_table, seed):
    rng = random.Random(seed)
    invalid_csv_texts = ['"Best day ever', 'my tv is 55"', '"Best" day']
    texts = [*invalid_csv_texts, "ok", '"quoted"', "a, b", ""]
    rows = [["date", "text", "image"]]
    rows.append(["1", rng.choice(invalid_csv_texts), rng.choice(["a.jpg", ""])])
    rows += [["2", rng.choice(texts), f"{stem}.jpg"] for stem in "bcd"]
    content = "".join("\t".join(row) + "\n" for row in rows)
    assert list_rows(read_table(content, "p.tsv")) == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,type,title\na,image,one\nb,image,two\n", "id,type,title/a,image,one/b,image,two"),
        ("code,type\nz,image\na,image\n", "code,type/z,image/a,image"),
        ("PAR1,image\n1,a.jpg\n", "PAR1,image/1,a.jpg"),
        ("sep=;\nimage;n\na.jpg;1,5\n", "image,n/a.jpg,1,5"),
        ("My photos,,\n,,\nnr,bild,x\n1,a.jpg,y\n,,\n", "nr,bild,x/1,a.jpg,y"),
        ("Exported by:,Ana\nnr,bild\n1,a.jpg\n", "nr,bild/1,a.jpg"),
        ("Exported 3 March, 2024\nimage,n\na.jpg,1\n", "image,n/a.jpg,1"),
        (",bild\n0,a.jpg\n", ",bild/0,a.jpg"),
        ("image\na.jpg|b.jpg\nc.jpg|d.jpg\n", "image/a.jpg|b.jpg/c.jpg|d.jpg"),
        ("media\na.jpg|b.jpg\nc.jpg|d.jpg\n", "media/a.jpg|b.jpg/c.jpg|d.jpg"),
        ("1,hello,\n2,hi,a.jpg\n3,ho,b.jpg\n", "1,2,3/1,hello,/2,hi,a.jpg/3,ho,b.jpg"),
        ("a.jpg,x\nb.jpg,y\n", "1,2/a.jpg,x/b.jpg,y"),
        ('image, text\na.jpg, "x, y"\n', "image,text/a.jpg,x, y"),
        ('image,text\na.jpg,"Best" day\nb.jpg,"open\n', 'image,text/a.jpg,"Best" day/b.jpg,"open'),
        ('image\ttext\na.jpg\t"say ""hi"", ok"\n', 'image,text/a.jpg,say "hi", ok'),
        ("image,text,n\na.jpg\nb.jpg,x,1,\n", "image,text,n/a.jpg,,/b.jpg,x,1"),
    ],
)
def test_header_and_delimiter_are_inferred(read_table, content, expected):
    rows = list_rows(read_table(content))
    assert "/".join(",".join(row) for row in rows) == expected


def test_long_field_is_not_truncated(read_table):
    body = "word " * 60_000
    assert list_rows(read_table(f"image,body\na.jpg,{body}\nb.jpg\n"))[1] == ["a.jpg", body]


def test_quoted_cell_resembling_rows_is_one_cell_and_logs_warning(read_table, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("cois_lightning"), "propagate", True)
    table = read_table('image,text\na.jpg,"Best\nb.jpg,hi\nx.jpg,55"\nb.jpg,ok\n')
    assert list_rows(table)[1:] == [["a.jpg", "Best\nb.jpg,hi\nx.jpg,55"], ["b.jpg", "ok"]]
    assert "line 2: a quoted cell spans lines" in caplog.text


@pytest.mark.parametrize(
    ("content", "file_name", "error_pattern"),
    [
        ('image,text\na.jpg,"x, y"\nb.jpg,"Best" day\n', "p.csv", "line 3: a quotation mark"),
        ("image,text\na.jpg,x\nb.jpg,x,y\nc.jpg,z\n", "p.csv", "line 3: more cells"),
        ('image,text\na.jpg,"x"\nb.jpg,"cut', "p.csv", "line 3: a quotation mark"),
        ('{"image": ["a.jpg", "b.jpg"]}', "p.json", "one JSON object with the keys image"),
        ('{"data": [{"image": "a.jpg"}], "meta": 1}\n', "p.jsonl", "holds many posts"),
        ("image,text\n", "p.csv", "has no rows"),
        (b"PK\x03\x04\x14\0", "p.csv", "ZIP archive"),
        (b"", "p.zip", "ZIP archive.*Extract"),
        (b"", "p.sav", "SPSS"),
        (b"not parquet", "p.parquet", "as Parquet"),
        ('{"image": "a.jpg"}\n', "p.csv", "holds JSON"),
        ('{"image": "a.jpg"}\n{"image": \n', "p.jsonl", "line 2: the JSON is damaged"),
        ("null", "p.json", "a single JSON value"),
        (b"PAR1\x15\x04", "p.csv", "a Parquet file"),
        ('["a.jpg"]', "p.json", "expected a JSON object"),
        (b'{"image": "\xe9.jpg"}\n', "p.jsonl", "line 1.*--encoding"),
        ('{"data": [], "includes": {}}\n', "p.jsonl", "twarc2 flatten"),
    ],
)
def test_unreadable_table_is_rejected(read_table, content, file_name, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        read_table(content, file_name)


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1254", "şöyle değil"), ("cp1252", "año"), ("shift_jis", "写真")]
)
def test_legacy_encoding_must_be_explicit(read_table, encoding, text):
    content = f"image,text\na.jpg,plain\nb.jpg,{text}\n".encode(encoding)
    with pytest.raises(UserError, match=r"line 3: .* not valid utf-8.*--encoding"):
        read_table(content).check_decoded("--encoding ")
    assert list_rows(read_table(content, encoding=encoding))[2] == ["b.jpg", text]


def test_byte_order_mark_overrides_requested_encoding(read_table):
    table = read_table("image,text\na.jpg,€\n".encode("utf-8-sig"), encoding="cp1252")
    assert list_rows(table) == [["image", "text"], ["a.jpg", "€"]]


@pytest.mark.parametrize("indent", [None, 1])
def test_json_object_with_one_array_gives_its_elements_as_rows(read_table, indent):
    export = {"name": "channel", "messages": [{"photo": "a.jpg"}, {"photo": "b.jpg"}]}
    table = read_table(json.dumps(export, indent=indent), "result.json")
    assert list_rows(table) == [["photo"], ["a.jpg"], ["b.jpg"]]


def test_unknown_encoding_is_rejected(read_table):
    with pytest.raises(UserError, match="Unknown encoding 'rot13'"):
        read_table("image\na.jpg\n", encoding="rot13")


@pytest.mark.parametrize("text", ["\N{MINUS SIGN}2", "€", "°", "ÉÀÈ", "½", "👍👍 ★★★"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encoding_is_detected(tmp_path, encoding, text):
    path = tmp_path / "a.txt"
    path.write_bytes(f"image,{text}\n".encode(encoding))
    assert read_text(path) == f"image,{text}\n"


def test_surrogates_in_file_names_are_escaped_and_restored():
    assert escape_surrogates("caf\udce9 é") == "caf\\udce9 é"
    assert restore_surrogates("C:\\users\\caf\\udce9") == "C:\\users\\caf\udce9"


@pytest.mark.parametrize("file_name", ["p.jsonl", "p.json"])
def test_json_preserves_64_bit_ids_and_flattens_objects(read_table, file_name):
    records = [
        {"id": 1700000000000000001, "image": ["a.jpg"], "user": {"name": "é", "n": 1.5}},
        {"id": 1700000000000000002, "image": [], "late": True, "user": {"name": "\ud83d"}},
    ]
    if file_name == "p.jsonl":
        content = "\n".join(map(json.dumps, records))
    else:
        content = json.dumps(records, indent=1)
    table = read_table(content, file_name)
    assert list_rows(table) == [
        ["id", "image", "user.name", "user.n", "late"],
        ["1700000000000000001", '["a.jpg"]', "é", "1.5", ""],
        ["1700000000000000002", "[]", "\\ud83d", "", "true"],
    ]
    assert table.typed.collect()["id"].to_list() == [record["id"] for record in records]


def test_parquet_preserves_64_bit_ids_and_flattens_structs(read_table, tmp_path):
    columns = {"id": [1700000000000000001], "image": [["a.jpg", "b.jpg"]], "u": [{"n": None}]}
    pl.DataFrame(columns).write_parquet(tmp_path / "p [1].parquet")
    expected = [["id", "image", "u.n"], ["1700000000000000001", '["a.jpg","b.jpg"]', ""]]
    assert list_rows(read_table(None, "p [1].parquet")) == expected


def test_parquet_with_embedded_images_is_rejected(read_table, tmp_path):
    pl.DataFrame({"image": [{"bytes": b"x", "path": "a"}]}).write_parquet(tmp_path / "p.parquet")
    with pytest.raises(UserError, match="images embedded"):
        read_table(None, "p.parquet")


def test_workbook_preserves_integers_and_ignores_other_sheets(read_table, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["name", "date"])
    workbook.active.append(["my study", "today"])
    sheet = workbook.create_sheet("posts")
    sheet.append(["id", "image"])
    sheet.append([1234567890123456, "a.jpg"])
    workbook.save(tmp_path / "p.xlsx")
    assert list_rows(read_table(None, "p.xlsx"))[1] == ["1234567890123456", "a.jpg"]
