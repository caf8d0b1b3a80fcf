"""Users' text as file names that are harmless and distinct on every system."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_UNSAFE = re.compile(r"[^\w .=,()\[\]-]|^[ .=-]|[ .]$")
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MAX_BYTES = 120


def file_names(texts: Iterable[str]) -> dict[str, str]:
    """A name for each text: itself if that is safe, and otherwise percent-encoded.

    A name that is too long, that Windows reserves, or that another differs from in letter case alone gets a digest.

    >>> list(file_names(["north", "../x", "=1+1"]).values())
    ['north', '%2E.%2Fx', '%3D1%2B1']
    """
    names = {text: _UNSAFE.sub(lambda match: "%" + _raw(match[0]).hex("%").upper(), text) for text in texts}
    folded = {name: unicodedata.normalize("NFD", name).casefold() for name in names.values()}
    uses = Counter(folded[name] for name in names.values())
    for text, name in names.items():
        if not name or uses[folded[name]] > 1 or len(name.encode()) > _MAX_BYTES or _DEVICES.match(name):
            start = name.encode()[:_MAX_BYTES].decode(errors="ignore").replace(".", "_")
            names[text] = f"{start}~{hashlib.sha256(_raw(text)).hexdigest()[:10]}"
    return names


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
