"""A URL in place of a path."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from .errors import KerasFileError


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[A-Za-z][\w+.:-]+://", text) is not None


@dataclass(frozen=True)
class Url:
    text: str

    @property
    def is_http(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    def __str__(self) -> str:
        """Without a password or a signature, since messages end up in logs."""
        shown = self.text.partition("?")[0] if self.is_http else self.text
        return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", shown)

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
