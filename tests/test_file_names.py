import unicodedata
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from plfed.utils.file_names import file_names

AWKWARD = ["", ".", "..", "../x", "a/b", "a\\b", "A", "a", "CON", "nul.txt", "x" * 300, "x" * 301, "-rf", "%2F", "/"]


def test_plain_ids_are_their_own_names():
    ids = ["7", "007", "Zürich", "St. Mary", "f0001_41", "北京"]
    assert list(file_names(ids).values()) == ids


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.sets(st.text(max_size=6) | st.sampled_from(AWKWARD), max_size=12))
def test_names_are_distinct_and_harmless(texts):
    names = list(file_names(texts).values())
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(texts)
    for name in names:
        assert Path(name).name == name and 0 < len(name.encode()) < 200
        assert not set(name) & set('<>:"/\\|?*\0\n') and name[0] not in ".-= " and name[-1] not in ". "
        assert name.partition(".")[0].upper() not in ("CON", "NUL")
