"""Reads texts as days since 1970."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np

DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
DATE_LIKE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}\b|[A-Za-z]{3,9} \d{1,2}, \d{4}|\d{4}-\d\d-\d\dT)"
_TIMES = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


def read_days(texts: np.ndarray, formats: Iterable[str] = ()) -> np.ndarray:
    """Each text as ISO 8601, or else in the first of ``formats`` that fits with or without a time; or NaN."""
    import pandas as pd

    seconds = np.fromiter(map(_iso_seconds, texts), float, len(texts))
    for own in formats:
        day = re.sub(f"({'|'.join(_TIMES)})$", "", own)
        for written in [own] if re.search("%[HIXc]", day) else [day + time for time in _TIMES]:
            if (left := np.isnan(seconds) & (texts != "now") & (texts != "today")).any():  # pandas takes these words.
                moments = pd.to_datetime(texts[left], format=written, errors="coerce", utc=True, cache=False)
                seconds[left] = (moments - _EPOCH_IN_UTC).total_seconds()
    return seconds / 86_400


def _iso_seconds(text: str) -> float:
    """A moment without a time zone is in UTC. pandas 2 would give it the zone of the text before it."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    return (moment - (_EPOCH if moment.tzinfo is None else _EPOCH_IN_UTC)).total_seconds()
