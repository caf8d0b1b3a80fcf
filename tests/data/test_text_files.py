import codecs

import pytest

from plfed.data.io import text as text_files
from plfed.data.io.text import read_text

TEXT = "site,price\nZürich,3 €\n“Århus”,4\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_saving_gives_the_same_text(tmp_path, encoding, newline):
    (file := tmp_path / "a.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(file) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ending", ["Zürich €\n", "café", "Jyväskylä", "5 µg"])
def test_the_whole_file_decides(tmp_path, encoding, ending):
    text = "1,2,north\n" * 50_000 + ending
    (file := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize(
    ("content", "message"), [(b"a\nPK\3\4\0\0\0\0", "line 2 holds a zero byte"), (codecs.BOM_UTF16_LE + b"a", "broken")]
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    (file := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(file)


def test_missing_files_folders_and_huge_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"a\.txt"):
        read_text("a.txt")
    with pytest.raises(ValueError, match="is a folder"):
        read_text(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT)
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 4)
    with pytest.raises(ValueError, match="limit"):
        read_text("a.txt")
