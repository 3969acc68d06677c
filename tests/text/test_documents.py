import pytest
from text.samples import pdf

from transom import TransomError
from transom.text import documents, parse_document, read_document


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, start, line_end):
    (tmp_path / "a.TXT").write_bytes(f"{start}Café{line_end}猫{line_end}".encode())
    assert read_document(tmp_path / "a.TXT") == "Café\n猫\n"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_read_when_named_and_never_guessed(encoding):
    assert parse_document("Café".encode(encoding), encoding=encoding) == "Café"
    with pytest.raises(TransomError, match="nor utf-8 text"):
        parse_document("Café".encode(encoding))


@pytest.mark.parametrize("encryption", [{}, {"user_password": "", "owner_password": "no printing"}])
def test_a_pdf_gives_its_pages_in_order(encryption):
    assert parse_document(pdf("First page", "Second page", **encryption)) == "First page\n\nSecond page"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"PK\x03\x04\0\0", "binary"),
        ("plain".encode("utf-16-le"), "NUL bytes"),
        (pdf(""), "without text"),
        (pdf("Cover sheet", "", ""), "without text on 2 of its 3 pages"),
        (pdf("Secret", user_password="word"), "password"),
        (pdf("Cut short")[:300], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_readable_text_gets_one_line(data, cause, caplog):
    with pytest.raises(TransomError, match=f"^report .*{cause}.*$"):
        parse_document(data, "report")
    assert not caplog.records


def test_wrong_paths_encodings_and_sizes_are_named(tmp_path, monkeypatch):
    file = tmp_path / "a.txt"
    with pytest.raises(TransomError, match="No such file"):
        read_document(file)
    with pytest.raises(TransomError, match="Is a directory"):
        read_document(tmp_path)
    file.write_text("a" * (1 << 20) + "b")
    with pytest.raises(TransomError, match="'rot13' is not a text encoding"):
        read_document(file, "rot13")
    monkeypatch.setattr(documents, "MAX_CHARACTERS", 5)
    with pytest.raises(TransomError, match="more than 5 characters"):
        parse_document(pdf("First page", "Second page"))
    monkeypatch.setattr(documents, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(TransomError, match="larger than 1 MiB"):
        read_document(file)
