"""Editing a labels file changes no byte outside the edited cells."""

import pytest

from cois_lightning.errors import UserError
from cois_lightning.review.labels_file import DEFAULT_RATER, LabelsFile


@pytest.mark.parametrize(
    ("file_name", "template", "new_row"),
    [
        ("l.tsv", 'image\tnote\tlabel\na.jpg\t"Best" day\tx\nb.jpg\t55"\t{}\n', "c.jpg\t\ty\n"),
        (
            "l.csv",
            '"image","label","n"\r\n"a.jpg","x","1"\r\n"b.jpg",{},"a\nb, ""c"""\r\n',
            "c.jpg,y,\r\n",
        ),
        ("l.csv", "\ufeffMy labels\n\nimage;label\na.jpg; x \n;\nb.jpg;{}\n", "c.jpg;y\n"),
        ("l.csv", 'note, image, label\n"a, b", a.jpg, x\nz, "b.jpg",{}\n', ",c.jpg,y\n"),
    ],
)
def test_edits_preserve_bytes_of_other_cells(tmp_path, file_name, template, new_row):
    path = tmp_path / file_name
    path.write_bytes(template.format("").encode())
    labels_file = LabelsFile(path)
    _, unlabeled_row = labels_file.iter_rows()
    labels_file.set_label("b.jpg", "y", DEFAULT_RATER, unlabeled_row)
    labels_file.set_label("c.jpg", "y", DEFAULT_RATER, None)
    labels_file.save()
    assert path.read_bytes() == (template.format("y") + new_row).encode()

    labels_file = LabelsFile(path)
    _, filled_row, added_row = labels_file.iter_rows()
    labels_file.remove_label(added_row, keep_row=False)
    labels_file.remove_label(filled_row, keep_row=True)
    labels_file.save()
    assert path.read_bytes() == template.format("").encode()


def test_row_is_appended_to_file_without_trailing_newline(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("image,label\na.jpg,x")
    labels_file = LabelsFile(path)
    labels_file.set_label('["b.jpg", "c.jpg"]', "y", DEFAULT_RATER, None)
    labels_file.save()
    assert [row.image for row in LabelsFile(path).iter_rows()] == ["a.jpg", '["b.jpg", "c.jpg"]']


def test_non_ascii_text_requires_explicit_legacy_encoding(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_bytes("image,label,note\na.jpg,x,é\n".encode("cp1252"))
    with pytest.raises(UserError, match="--encoding"):
        LabelsFile(path).set_label("b.jpg", "x", "Zoë", None)
    labels_file = LabelsFile(path, "cp1252")
    labels_file.set_label("b.jpg", "x", "Zoë", None)
    labels_file.save()
    assert path.read_text("cp1252").splitlines()[1:] == ["a.jpg,x,é,rater 1", "b.jpg,x,,Zoë"]
