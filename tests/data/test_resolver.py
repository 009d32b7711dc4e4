"""Resolving table cells to image files: each row gets exactly its images, or an error."""

import csv
import json
import random
from pathlib import PurePosixPath
from unittest.mock import Mock
from urllib.parse import quote

import openpyxl
import polars as pl
import pytest

from cois_lightning.data.resolver import rules
from cois_lightning.data.resolver.references import split_cell
from cois_lightning.data.resolver.resolution import match_names, resolve_cells
from cois_lightning.data.resolver.tables import make_matcher, read_image_table, resolve_table
from cois_lightning.errors import UserError
from tests.helpers.dataset_files import write_file
from tests.helpers.seeds import make_seed_params

URL = "https://cdn.example.org/media"
POST_ID = 1700000000000000001
MANIFEST_URLS = [f"{URL}/{directory}/hq.jpg" for directory in "abc"]


def create_files(root, paths):
    """Create `root`, and a file with distinct content at each of `paths` below it."""
    root.mkdir(parents=True, exist_ok=True)
    for path in paths:
        write_file(root / path, path)


def write_posts(path, header, rows):
    """Write rows in the format of `path`. Only JSON Lines and Parquet take list cells."""
    if path.suffix == ".jsonl":
        records = [dict(zip(header, row, strict=True)) for row in rows]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pl.DataFrame(rows, schema=header, orient="row").write_parquet(path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in [header, *rows]:
            workbook.active.append(list(map(str, row)))
        workbook.save(path)
    else:
        delimiter = "\t" if path.suffix == ".tsv" else ","
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([header, *rows])


def resolve_table_file(path, root, image_column=None):
    """Read the table at `path`, and resolve its image column against the files below `root`."""
    matcher = make_matcher(root, path)
    table = read_image_table(path, matcher, image_column, None, has_labels=False)
    return resolve_table(table, matcher, image_column, "--image-column")


@pytest.fixture
def resolve_references(tmp_path):
    """A function that creates files in tmp_path/root, and returns each cell's paths or error."""

    def create_files_and_resolve(files, cells):
        create_files(tmp_path / "root", files)
        resolution = resolve_cells([pl.Series(cells)], make_matcher(tmp_path / "root"))
        results = zip(resolution.iter_paths(), resolution.rows["error"], strict=True)
        return [paths or error for paths, error in results]

    return create_files_and_resolve


FILE_LAYOUTS = {
    "flat": "{key}x{number}.jpg",
    "by account": "account_{account}/{key}x{number}.png",
    "post id": "account_{account}/{id}_{number}.jpg",
    "repeated name": "{id}/{number}.jpg",
    "special characters": "é {key}, {number}.JPG",
}
REFERENCE_FORMATTERS = {
    "path": lambda path: path,
    "name": lambda path: PurePosixPath(path).name,
    "other case": lambda path: path.swapcase(),
    "windows": lambda path: "C:\\me\\" + path.replace("/", "\\"),
    "url": lambda path: f"{URL}/{quote(path)}",
    "url of name": lambda path: f"{URL}/w_4,h_3/{quote(PurePosixPath(path).name)}?name=large",
}
LIST_FORMATTERS = [",".join, "; ".join, " ".join, "|".join, "\n".join, json.dumps, repr]


def generate_posts(rng, layout):
    """Return up to three image paths in `layout` for each post. The first post has an image."""
    posts = []
    for index in range(rng.randint(3, 8)):
        fields = {"id": POST_ID + index, "key": f"k{index}", "account": index % 2}
        image_count = rng.randint(1 if index == 0 else 0, 3)
        numbers = range(1, image_count + 1)
        posts.append([FILE_LAYOUTS[layout].format(**fields, number=number) for number in numbers])
    return posts


def generate_table(rng, posts, reference_format, format_list):
    """Return the header and the rows of `posts`, with distractor columns, in random column order.

    If `reference_format` is "id", the table has no image column besides the post id.
    """
    header = ["id", "text", "author_avatar", rng.choice(["image", "media_urls", "attachments"])]
    format_reference = REFERENCE_FORMATTERS.get(reference_format, str)
    rows = []
    for index, paths in enumerate(posts):
        text = "".join(rng.choices(['"', ",", "\n", " ", "é", "see k0x1.jpg "], k=index)) + "x"
        image_cell = format_list([format_reference(path) for path in paths])
        rows.append([POST_ID + index, text, f"{URL}/avatar_{index}.jpg", image_cell])
    column_count = 3 if reference_format == "id" else 4
    column_order = rng.sample(range(column_count), k=column_count)
    header, *rows = ([row[index] for index in column_order] for row in [header, *rows])
    return header, rows


@pytest.mark.parametrize("seed", make_seed_params(300))
def test_random_table_resolves_rows_to_expected_images_or_error(tmp_path, seed):
    rng = random.Random(seed)
    layout = rng.choice(list(FILE_LAYOUTS))
    reference_formats = list(REFERENCE_FORMATTERS)
    if layout == "post id":
        reference_formats += ["id"] * 3
    reference_format = rng.choice(reference_formats)
    suffix = rng.choice([".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
    list_formatters = list(LIST_FORMATTERS)
    if suffix in (".jsonl", ".parquet"):
        list_formatters += [list] * 4
    format_list = rng.choice(list_formatters)

    posts = generate_posts(rng, layout)
    missing_paths = {path for paths in posts[1:] for path in paths if rng.random() < 0.2}
    root = tmp_path / "images"
    create_files(root, [f"avatar_{index}.jpg" for index in range(len(posts))])
    create_files(root, {path for paths in posts for path in paths} - missing_paths)
    table_path = tmp_path / f"posts{suffix}"
    write_posts(table_path, *generate_table(rng, posts, reference_format, format_list))

    resolution = resolve_table_file(table_path, root).resolution
    # A file name that occurs in several posts does not identify one file.
    is_ambiguous = layout == "repeated name" and reference_format in ("name", "url of name")
    results = zip(posts, resolution.iter_paths(), resolution.rows["error"], strict=True)
    for paths, actual, error in results:
        if is_ambiguous:
            file_names = {PurePosixPath(path).name for path in paths}
            assert {PurePosixPath(path).name for path in actual} <= file_names
            assert error or len(actual) == len(paths)
        else:
            expected = [path for path in paths if path not in missing_paths]
            assert actual == expected
            # A post id does not reveal that some of the post's files are missing.
            has_missing_reference = expected != paths and reference_format != "id"
            assert bool(error) == (not expected or has_missing_reference)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['a.jpg' 'b.jpg']", ["a.jpg", "b.jpg"]),
        ('c("a.jpg", "b.jpg")', ["a.jpg", "b.jpg"]),
        ("{a.jpg,b.jpg}", ["a.jpg", "b.jpg"]),
        ("[{'url': 'a.jpg', 'n': None}, {'photo': 'b.jpg'}]", ["a.jpg", "b.jpg"]),
        ('[{"type": "video"}]', ["The file of {'type': 'video'}"]),
        ("2024-01-03 10:00:00", ["2024-01-03 10:00:00"]),
        ('[{"url": "https://t.co/x", "media_url_https": "https://h/a.jpg"}]', ["https://h/a.jpg"]),
        ("my cat, 1.jpg; my dog.png", ["my cat, 1.jpg", "my dog.png"]),
        ("https://h/a.jpg?crop=1,2,https://h/b", ["https://h/a.jpg?crop=1,2", "https://h/b"]),
        ("https://h/a.jpghttps://h/b.jpg", ["https://h/a.jpg", "https://h/b.jpg"]),
        ("https://h/p?url=https://g/a.jpg", ["https://h/p?url=https://g/a.jpg"]),
        ("a.jpg,", ["a.jpg"]),
        ("[11, null, 12]", ["11", "12"]),
        ("11 12", ["11", "12"]),
        ("John Smith", ["John Smith"]),
        ("[]", []),
    ],
)
def test_cell_is_split_into_references(cell, expected):
    assert split_cell(cell) == expected


@pytest.mark.parametrize(
    ("files", "cell", "expected"),
    [
        (["0007.jpg"], "7.0", ["0007.jpg"]),
        (["a.png", "a.jpg"], f"{URL}/a.jpg", ["a.jpg"]),
        (["my cat.jpg"], "my\N{NO-BREAK SPACE}cat.jpg", ["my cat.jpg"]),
        (["a.bmp"], "a.jpg", ["a.bmp"]),
        (["a.jpg"], f"{URL}/a.jpg:large", ["a.jpg"]),
        (["a.jpg"], f"{URL}/a?format=jpg&name=large", ["a.jpg"]),
        (["b.jpg"], "https://[removed]/b.jpg", ["b.jpg"]),
        (["x/a.jpg, b.jpg"], "a.jpg, b.jpg", ["x/a.jpg, b.jpg"]),
        (
            ["7_10.jpg", "7_2.jpg", "7.jpg", "7-1.jpg", "71.jpg"],
            "7",
            ["7.jpg", "7_2.jpg", "7_10.jpg"],
        ),
        (
            [f"{POST_ID}/{number}.jpg" for number in (1, 2)],
            str(POST_ID),
            [f"{POST_ID}/{number}.jpg" for number in (1, 2)],
        ),
        (
            [f"{POST_ID}_{suffix}.jpg" for suffix in ("1", "2_big", "profile_pic")],
            str(POST_ID),
            [f"{POST_ID}_1.jpg", f"{POST_ID}_2_big.jpg"],
        ),
        (["p_1.jpg", "p_1.mp4", "p_2.jpg"], "p", ["p_1.mp4", "p_2.jpg"]),
        ([f"tumblr_blog_{POST_ID}_01.jpg"], str(POST_ID), [f"tumblr_blog_{POST_ID}_01.jpg"]),
        (
            ["2023-03-25_15-01-02_UTC_1.jpg"],
            "2023-03-25 15:01:02",
            ["2023-03-25_15-01-02_UTC_1.jpg"],
        ),
        (["my cat (1).jpg"], "/data/upload/3/1a2b3c4d-my_cat_1.jpg", ["my cat (1).jpg"]),
        (["my cat.jpg"], "/data/local-files/?d=photos/my%20cat.jpg", ["my cat.jpg"]),
    ],
)
def test_reference_resolves_to_its_files(resolve_references, files, cell, expected):
    assert resolve_references(files, [cell]) == [expected]


def test_exact_case_match_takes_precedence():
    # A case-insensitive file system can't store both files, so this matches only their names.
    assert match_names(["aB"], ["aB.jpg", "Ab.jpg"]) == [0]


@pytest.mark.parametrize(
    ("files", "cell", "expected_error"),
    [
        (["dogs/1.jpg"], "cats/1.jpg", "is missing"),
        (["1.jpg", "cats/2.jpg"], "cats/1.jpg", "is missing"),
        (["dogs/1.jpg", "cats/2.jpg"], f"{URL}/cats/1.jpg", "is missing"),
        (["day.jpg"], "day.2", "is missing"),
        (["IMG_1234.jpg"], "IMG", "is missing"),
        (["dogs/1.jpg", "cats/1.jpg"], "1.jpg", "could be any of"),
        (["a/7_1.jpg", "b/7_2.jpg"], "7", "could be any of"),
        (["1.jpg", "23457.jpg"], "1,23457E+17", "a spreadsheet has rounded"),
    ],
)
def test_unresolvable_reference_gives_error(resolve_references, files, cell, expected_error):
    assert expected_error in resolve_references(files, [cell])[0]


@pytest.mark.parametrize(
    "cells",
    [
        [f"{URL}/va/hq.jpg", f"{URL}/vb/hq.jpg"],
        [f"{URL}/hq.jpg?id=1", f"{URL}/hq.jpg?id=2"],
        ["https://one.example.org/hq.jpg", "https://two.example.org/hq.jpg"],
        ["march/hq.jpg", "april/hq.jpg"],
        ["hq.png", "hq.gif"],
        ["/data/upload/3/1a2b3c4d-hq.jpg", "/data/upload/3/1a2b3c4e-hq.jpg"],
    ],
)
def test_colliding_references_give_errors(resolve_references, cells):
    for error in resolve_references(["hq.jpg", "hq-1.jpg"], cells):
        assert all(cell in error for cell in cells)


@pytest.mark.parametrize(
    ("path", "colliding_path"), [("1.jpg", "b/1.jpg"), ("b/1.jpg", "1.jpg"), ("1.jpg", "1.png")]
)
def test_exact_path_takes_precedence_in_collision(resolve_references, path, colliding_path):
    paths, error = resolve_references([path], [path, colliding_path])
    assert paths == [path]
    assert "different references" in error


@pytest.mark.parametrize(
    "cells",
    [["a.jpg", "A.JPG", "./a.jpg", "a"], [f"{URL}/a.jpg?name=small", f"{URL}/a.jpg?name=large"]],
)
def test_equivalent_references_resolve_to_same_file(resolve_references, cells):
    assert resolve_references(["a.jpg"], cells) == [["a.jpg"]] * len(cells)


def test_numbered_file_with_separate_row_is_not_matched_by_prefix(resolve_references):
    assert resolve_references(["a.jpg", "a_1.jpg"], ["a", "a_1"]) == [["a.jpg"], ["a_1.jpg"]]


def write_download_manifest(root, post_ids):
    """Write the manifest of `MANIFEST_URLS`, whose last download failed, to `root`."""
    file_names = ["hq-1.jpg", "hq.jpg", "hq-2.jpg"]
    manifest = {
        url: {"filename": file_name, "success": file_name != "hq-2.jpg", "post_ids": [post_id]}
        for url, file_name, post_id in zip(MANIFEST_URLS, file_names, post_ids, strict=True)
    }
    write_file(root / ".metadata.json", json.dumps(manifest))


def test_download_manifest_disambiguates_colliding_urls(resolve_references, tmp_path):
    write_download_manifest(tmp_path / "root", post_ids=["0", "1", "2"])
    *paths, error = resolve_references(["hq.jpg", "hq-1.jpg"], MANIFEST_URLS)
    assert paths == [["hq-1.jpg"], ["hq.jpg"]]
    assert "not downloaded" in error


def test_download_manifest_maps_post_id_to_its_files(tmp_path):
    create_files(tmp_path, ["hq.jpg", "hq-1.jpg"])
    write_download_manifest(tmp_path, post_ids=[7, 7, 7])
    rows = resolve_cells([pl.Series(["7"])], make_matcher(tmp_path)).rows
    assert rows["paths"].to_list() == [["hq-1.jpg", "hq.jpg"]]
    assert "not downloaded" in rows["error"][0]


def test_url_directory_must_match_if_directories_of_other_urls_match(resolve_references):
    urls = [f"{URL}/ana/1.jpg", f"{URL}/bo/2.jpg"]
    paths, error = resolve_references(["ana/1.jpg", "ana/2.jpg"], urls)
    assert paths == ["ana/1.jpg"]
    assert "is missing" in error


def test_shortcodes_are_case_sensitive(resolve_references):
    paths, error = resolve_references(["CxYz12AbCdE.jpg"], ["CxYz12AbCdE", "CxYz12AbCde"])
    assert paths == ["CxYz12AbCdE.jpg"]
    assert "different references" in error


def test_path_parse_count_is_linear_when_all_files_have_same_name(resolve_references, monkeypatch):
    parse_path = Mock(wraps=rules.parse_path)
    monkeypatch.setattr(rules, "parse_path", parse_path)
    files = [f"{index}/1.jpg" for index in range(300) if index % 10]
    results = resolve_references(files, [f"{URL}/{index}/1.jpg" for index in range(300)])
    assert [result[0] for result in results if isinstance(result, list)] == files
    assert parse_path.call_count < 3 * 300


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id,photo,media\n1,1,3.jpg\n2,0,\n3,1,4.jpg", "media"),
        ("id,photos,media\n1,2,3.jpg|4.jpg\n2,1,5.jpg", "media"),
        ("id,image\n1,3\n2,4", "image"),
        ("likes,id\n1,3\n2,4", "id"),
        ("thumbnail_url,media_url\nhttps://h/1.jpg,https://h/2.jpg", "media_url"),
        ("first,all\n1.jpg,1.jpg|2.jpg", "all"),
        (f"id,media_url\n{POST_ID},https://h/gone.jpg", "id"),
        ("id,media_url\n1,https://h/gone.jpg", "media_url"),
        ("id,media,pfp\n1,https://h/gone.jpg,2.jpg", "media"),
        ("id,media,authorAvatar\n1,https://h/gone.jpg,2.jpg", "media"),
    ],
)
def test_image_column_is_inferred_from_header_and_cells(tmp_path, content, expected):
    create_files(tmp_path, [*(f"{number}.jpg" for number in range(6)), f"{POST_ID}_1.jpg"])
    (tmp_path / "posts.csv").write_text(content)
    assert resolve_table_file(tmp_path / "posts.csv", tmp_path).name == expected


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("front,back\n1.jpg,2.jpg", "front and back.*--image-column"),
        ("text,profile_image_url\nhi,1.jpg", "--image-column"),
        ("text,likes\nhi,1\nho,2", "--image-column"),
        ("respondent,1.jpg,2.jpg\nx,good,bad\ny,bad,bad", "survey with a column for each image"),
        ("time,Mood [1.jpg],Mood [2.jpg]\nx,good,bad", "survey with a column for each image"),
    ],
)
def test_ambiguous_image_column_is_rejected(tmp_path, content, error_pattern):
    create_files(tmp_path, ["1.jpg", "2.jpg"])
    (tmp_path / "posts.csv").write_text(content)
    with pytest.raises(UserError, match=error_pattern):
        resolve_table_file(tmp_path / "posts.csv", tmp_path)


def test_multiple_image_columns_are_combined(tmp_path):
    create_files(tmp_path, ["1.jpg", "2.jpg", "3.jpg"])
    (tmp_path / "posts.csv").write_text("front,back\n1.jpg,2.jpg\n,3.jpg\n")
    resolution = resolve_table_file(tmp_path / "posts.csv", tmp_path, "front,back").resolution
    assert list(resolution.iter_paths()) == [["1.jpg", "2.jpg"], ["3.jpg"]]
    assert resolution.rows["error"].to_list() == [None, None]


def test_gallery_dl_row_resolves_to_one_file(tmp_path):
    files = [f"twitter/ana/{POST_ID}_{number}.jpg" for number in (1, 2)]
    create_files(tmp_path, [*files, "me.jpg"])
    header = ["tweet_id", "conversation_id", "num", "filename", "extension", "author"]
    author = {"id": 1, "profile_image": f"{URL}/me.jpg"}
    rows = [[POST_ID, POST_ID, number, f"Fx{number}Q", "jpg", author] for number in (2, 1)]
    write_posts(tmp_path / "posts.jsonl", header, rows)
    resolution = resolve_table_file(tmp_path / "posts.jsonl", tmp_path).resolution
    assert list(resolution.iter_paths()) == [files[1:], files[:1]]


def test_tweet_resolves_to_all_images_in_extended_entities(tmp_path):
    create_files(tmp_path, ["a.jpg", "b.jpg", "me.jpg"])
    media = [{"url": "https://t.co/x", "media_url_https": f"{URL}/{stem}.jpg"} for stem in "ab"]
    row = [POST_ID, {"media": media[:1]}, {"media": media}, {"profile_image_url": f"{URL}/me.jpg"}]
    write_posts(tmp_path / "t.jsonl", ["id", "entities", "extended_entities", "user"], [row])
    resolution = resolve_table_file(tmp_path / "t.jsonl", tmp_path).resolution
    assert list(resolution.iter_paths()) == [["a.jpg", "b.jpg"]]
