"""A URL in place of a path."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from .errors import KerasFileError

# fsspec chains file systems, as in `zip://m.h5::https://host/all.zip`.
_CHAINED = re.compile(r"::(?=[A-Za-z][\w+.-]*(?:://|::))")
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.:-]+://\S*[^\s.,:)'\"`]")


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[A-Za-z][\w+.:-]+://", text) is not None


def _without_secrets(address: str) -> str:
    """One address, such as `https://me:key@host/m.h5?sig=1`, as `https://host/m.h5`."""
    scheme, separator, rest = address.partition("://")
    if not separator:  # In `simplecache::https://...`, the first link of the chain is one word.
        return address
    try:
        parts = urlsplit(f"//{rest}")
        _ = parts.port  # This raises unless what follows the host's colon is a number.
    except ValueError:
        # A password with a bare `/`, `?` or `#` ends the host too early: `me:pa/ss@host`.
        return f"{scheme}://{re.split('[?#;]', rest.rpartition('@')[2])[0]}"
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.partition(';')[0]}"


@dataclass(frozen=True, repr=False)
class Url:
    text: str

    @property
    def is_http(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    def __str__(self) -> str:
        """Without a user, a password or a query, since messages end up in logs."""
        links = []
        for link in _CHAINED.split(self.text):
            links.append(_without_secrets(link))
            if "?" in link:  # All that follows belongs to the query, even another address.
                break
        return "::".join(links)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def name(self) -> str:
        name = str(self).rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    def _at(self, folder: str, name: str) -> Url:
        if "::" in name:  # With that, fsspec would go on to another file system.
            raise KerasFileError(f"It names the file {name!r}, which is not followed.")
        query = urlsplit(self.text).query if self.is_http else ""
        return Url(f"{folder}/{quote(name) if self.is_http else name}{'?' if query else ''}{query}")

    @property
    def _location(self) -> str:
        return (self.text.partition("?")[0] if self.is_http else self.text).rstrip("/")

    def __truediv__(self, name: str) -> Url:
        return self._at(self._location, name)

    def with_name(self, name: str) -> Url:
        return self._at(self._location.rpartition("/")[0], name)


def shown(place: object) -> str:
    """A path or a URL as a message may have it."""
    return str(Url(str(place)) if is_url(place) else place)


def with_urls_shown(message: str) -> str:
    """Another library's message, which may quote an address with its secrets."""
    return _URL_IN_TEXT.sub(lambda found: str(Url(found[0])), message)
