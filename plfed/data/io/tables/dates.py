"""Reads texts as days since 1970."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.tables.numbers import PLAIN
from plfed.data.io.tables.sheet import in_pieces, matches

DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_DAY_AND_TIME = r"(?s)^(?P<day>.*?)(?:\s+(?P<time>\d{1,2}:\d{1,2}(?::\d{1,2})?(?:\s+[AaPp][Mm])?))?$"
_DATE_LIKE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}\b|[A-Za-z]{3,9} \d{1,2}, \d{4}|\d{4}-\d\d-\d\dT")
_USUAL_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?$"


class Dates:
    """Texts that may be dates, prepared once for trying several formats. ISO 8601 is read under any format.

    A million moments fall on a few thousand days and 86,400 seconds, so the two parts are read separately.
    """

    def __init__(self, cells: pa.Array) -> None:
        self._seconds = np.full(len(cells), np.nan)
        usual = matches(cells, _USUAL_ISO)
        with suppress(pa.ArrowInvalid):  # Such as 30 February. Python then reads each text by itself.
            self._seconds[usual] = cells.filter(usual).cast(pa.timestamp("s")).cast(pa.int64())
        likely = np.isnan(self._seconds) & matches(cells, r"^\d{4}[-\dW]")
        self._seconds[likely] = _each(cells.filter(likely), _iso_seconds)
        self._others = np.flatnonzero(np.isnan(self._seconds))
        self._cells = cells.take(self._others) if len(self._others) < len(cells) else cells
        pieces = (_days_and_times(self._cells[own]) for own in in_pieces(len(self._cells)))
        self._days, times = (
            pa.chunked_array(part).unify_dictionaries().combine_chunks()
            for part in zip(*([own.dictionary_encode() for own in piece] for piece in pieces), strict=True)
        )
        self._times = _each(times.dictionary, _time_of_day)[times.indices.to_numpy()]

    @property
    def all_iso(self) -> bool:
        return not len(self._others)

    def days(self, date_format: str) -> np.ndarray:
        """Each text's days since 1970. The first text that does not fit is NaN, and later ones may be."""
        day_format = re.sub(f" ({'|'.join(_TIMES)})$", "", date_format)
        if re.search("%[HIXc]", day_format):
            found = _until_failure(self._cells, date_format)
        else:
            found = _until_failure(self._days.dictionary, day_format)[self._days.indices.to_numpy()] + self._times
        self._seconds[self._others] = found
        return self._seconds / 86_400


def is_date(text: str, given: Sequence[str], formats: Sequence[str]) -> bool:
    """Whether ``text`` is a date in one of ``formats``. A plain number never is, as 20240131 may be an amount."""
    candidates = formats if _DATE_LIKE.match(text) else () if re.match(PLAIN, text) else given
    dates = Dates(pa.array([text])) if candidates else None
    return dates is not None and any(not np.isnan(dates.days(candidate)[0]) for candidate in candidates)


def _days_and_times(cells: pa.Array) -> list[pa.Array]:
    if len(cells) and matches(cells, r"^\S+ \d+:[\d:]+$").all():  # Splitting is many times faster than extracting.
        parts = pc.split_pattern(cells, " ")
        return [pc.list_element(parts, 0), pc.list_element(parts, 1)]
    return pc.extract_regex(cells, _DAY_AND_TIME).flatten()


def _each(cells: pa.Array, read: Callable[[str], float]) -> np.ndarray:
    texts = (text for own in in_pieces(len(cells)) for text in cells[own].to_pylist())
    return np.fromiter(map(read, texts), float, len(cells))


def _until_failure(cells: pa.Array, date_format: str) -> np.ndarray:
    seconds = np.full(len(cells), np.nan)
    with suppress(ValueError, re.error):
        for position, cell in enumerate(cells):
            seconds[position] = _since_1970(datetime.strptime(cell.as_py(), date_format))
    return seconds


_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


def _since_1970(moment: datetime) -> float:
    """Seconds. A moment without a time zone is in UTC."""
    return (moment - (_EPOCH if moment.tzinfo is None else _EPOCH_IN_UTC)).total_seconds()


def _iso_seconds(text: str) -> float:
    try:
        return _since_1970(datetime.fromisoformat(text))
    except ValueError:
        return math.nan


def _time_of_day(text: str) -> float:
    """The seconds since midnight, which an empty text stands for."""
    if not (match := re.fullmatch(r"(\d\d?):([0-5]?\d)(?::([0-5]?\d))?(?:\s+([AP])M)?", text.upper())):
        return math.nan if text else 0
    hour, half = int(match[1]), match[4]
    if hour not in (range(1, 13) if half else range(24)):
        return math.nan
    return 3600 * (hour % 12 + 12 * (half == "P") if half else hour) + 60 * int(match[2]) + int(match[3] or 0)
