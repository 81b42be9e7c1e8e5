"""Files behind a URL, through fsspec. Only the stretches that are read are fetched."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import errno
import re
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ..base import limits
from ..base.errors import KerasFileError, missing_extra
from ..base.url import Url, with_urls_shown

_LEAST_BYTES = 48 << 10  # HDF5 keeps its structure in small pieces between the tensors.
_MOST_AHEAD_BYTES = 8 << 20
_CACHE_BYTES = 64 << 20
_TAIL_BYTES = 2 << 10  # Of a zip, this holds the checksums.
_QUIET_SECONDS = 60
_BUSY_STATUSES = (429, 500, 502, 503, 504)
_PAUSES_SECONDS = (0.25, 1, 2, 4)  # Between tries, where a busy server does not say how long.
_LONGEST_PAUSE_SECONDS = 30
_VALID_IN_URL = "%/:?&=@+,;$!'()*[]~#"


class NoRangesError(Exception):
    """The server sends only the whole file."""


@contextlib.contextmanager
def _reaching(url: Url) -> Iterator[None]:
    """Each file system raises its own errors."""
    try:
        yield
    except (KerasFileError, NoRangesError):
        raise
    except ImportError as error:
        if error.name in ("fsspec", "aiohttp") or url.is_http:
            raise missing_extra("Opening a URL", "remote") from None
        raise KerasFileError(f"fsspec needs another package for it: {error}", file=url) from None
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file (404)", str(url)) from None
    except Exception as error:
        if type(error).__name__ == "TooManyRedirects":
            raise KerasFileError(
                "the server redirects it in a circle, as some do for want of a sign-in.", file=url
            ) from None
        # The message may quote this address, or one that it led to, with a signature in its query.
        reason = f"{type(error).__name__}: {error}".replace(url.text, str(url))
        reason = re.sub(r"\?\S+", "", with_urls_shown(reason))
        if type(error).__name__.startswith("InvalidU"):  # It quotes the address in pieces.
            reason = "the address is not valid; a password needs percent-encoding"
        raise KerasFileError(
            f"it could not be fetched ({reason}). Try again, or download it first.", file=url
        ) from None


def _changed(url: Url) -> KerasFileError:
    return KerasFileError(
        "it has changed on the server since it was opened. Open it again.", file=url
    )


def _pause_before_next_try(retry_after: str | None, default: float) -> float:
    """`Retry-After` is a number of seconds or a date."""
    seconds = default
    if retry_after and retry_after.strip().isdecimal():
        seconds = float(retry_after)
    elif retry_after and (date := email.utils.parsedate_tz(retry_after)):
        seconds = email.utils.mktime_tz(date) - time.time()
    return min(max(seconds, 0), _LONGEST_PAUSE_SECONDS)


class _Store:
    """A file in any of fsspec's file systems."""

    is_checked_by_fetch = False  # Whether each answer says which version it is from.

    def __init__(self, url: Url) -> None:
        import fsspec

        self.url = url
        self.system, self.path = fsspec.core.url_to_fs(url.text)

    def names(self) -> list[str] | None:
        """The files in it, if it is a folder."""
        self.system.invalidate_cache()
        if self.system.info(self.path)["type"] != "directory":
            return None
        return sorted(name[len(self.path) :].lstrip("/") for name in self.system.find(self.path))

    def version(self) -> tuple[int, object]:
        """Its size, and whatever else changes when it does."""
        self.system.invalidate_cache()
        found = {key.lower(): value for key, value in self.system.info(self.path).items()}
        marks = ("etag", "generation", "blob_id", "mtime", "lastmodified", "created")
        return found["size"], [found.get(key) for key in marks]

    def fetch(self, start: int, stop: int) -> bytes:
        return self.system.cat_file(self.path, start, stop)

    def chunks(self) -> Iterator[bytes]:
        with self.system.open(self.path, block_size=0) as file:
            while chunk := file.read(_MOST_AHEAD_BYTES):
                yield chunk


class _WebStore(_Store):
    """fsspec takes any answer for the range that it asked for, so its session is used directly."""

    def __init__(self, url: Url, address: str, headers: dict[str, str]) -> None:
        """`url` is the file as the user named it, and `address` is where it is fetched from."""
        import fsspec

        # `trust_env` heeds HTTP_PROXY. A signed address must reach the server letter for letter,
        # also where a redirect gives it.
        session_options = {"trust_env": True, "requote_redirect_url": False}
        session_options |= fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        self.system = fsspec.filesystem("http", encoded=True, client_kwargs=session_options)
        self.url, self.path, self._headers = url, quote(address, _VALID_IN_URL), headers
        self._version: tuple[int, object] | None = None

    def _run(self, coroutine: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self.system.loop, coroutine, *arguments)

    async def _request(self, headers: dict[str, str]) -> Any:
        import aiohttp

        options = {**self.system.kwargs}
        options["headers"] = {
            **options.get("headers", {}),
            **self._headers,
            "Accept-Encoding": "identity",
            **headers,
        }
        options.setdefault(
            "timeout", aiohttp.ClientTimeout(connect=_QUIET_SECONDS, sock_read=_QUIET_SECONDS)
        )
        session = await self.system.set_session()
        address = self.system.encode_url(self.path)
        response = await session.get(address, **options)
        for pause in _PAUSES_SECONDS:
            if response.status not in _BUSY_STATUSES:
                break
            response.close()
            await asyncio.sleep(_pause_before_next_try(response.headers.get("Retry-After"), pause))
            response = await session.get(address, **options)
        if response.status >= 400:
            response.close()
            if response.status == 404:
                raise FileNotFoundError
            if response.status == 416:
                raise _changed(self.url) if self._version else NoRangesError
            raise KerasFileError(
                f"the server answers {response.status} {response.reason}.", file=self.url
            )
        return response

    async def _range(self, start: int, stop: int) -> bytes:
        async with await self._request({"Range": f"bytes={start}-{stop - 1}"}) as response:
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            # A range of a file that is stored compressed is a part of the compressed bytes.
            is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
            if response.status != 206 or not sent or int(sent[1]) != start or is_encoded:
                response.close()
                if self._version is None:
                    raise NoRangesError
                raise KerasFileError(
                    "the server sent another range than was asked for. Download it first.",
                    file=self.url,
                )
            tag = response.headers.get("ETag")
            version = int(sent[2]), (tag, response.headers.get("Last-Modified"))
            if self._version not in (None, version):
                raise _changed(self.url)
            self._version, self.is_checked_by_fetch = version, tag is not None
            return await response.read()

    def version(self) -> tuple[int, object]:
        if self._version is None:
            self.fetch(0, 1)
        assert self._version
        return self._version

    def fetch(self, start: int, stop: int) -> bytes:
        """A server may send less of a range than was asked for, so the rest is asked for again."""
        pieces = []
        while start < stop and (piece := self._run(self._range, start, stop)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def chunks(self) -> Iterator[bytes]:
        response = self._run(self._request, {})
        received = 0
        try:
            while chunk := self._run(response.content.read, _MOST_AHEAD_BYTES):
                received += len(chunk)
                if "Content-Encoding" in response.headers and response.content_length:
                    limits.check_expansion(received, response.content_length, "The download")
                yield chunk
        finally:
            self.system.loop.call_soon_threadsafe(response.close)


def _store(url: Url) -> _Store:
    if url.is_http:
        return _WebStore(url, url.text, {})
    store = _Store(url)
    if url.text.startswith("hf://"):
        # Its file system would ask the Hub's API about the file for each piece, and the API allows
        # few calls. The file's download address needs none.
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=store.system.token)
        return _WebStore(url, store.system.url(store.path), headers)
    return store


def names_in(url: Url) -> list[str] | None:
    """The files in a folder. None if it is no folder, as a web address never is."""
    with _reaching(url):
        return None if url.is_http else _Store(url).names()


def download(url: Url) -> Iterator[bytes]:
    with _reaching(url):
        yield from _store(url).chunks()


class RemoteFile:
    """A `ByteSource`. Where no answer says which version it is from, its end is read again."""

    is_remote = True

    def __init__(self, url: Url) -> None:
        self.name, self._url = str(url), url
        self._lock = threading.RLock()
        self._pieces: dict[int, bytes] = {}  # By offset, the one used last at the end.
        self._run = 0, 0  # Where the latest run of consecutive reads starts and stops.
        self._is_opening, self.is_closed = True, False
        with _reaching(url):
            self._store = _store(url)
            self._version = self._store.version()
            self.size = self._version[0]
            self._tail = self._fetch_tail()

    def _fetch_tail(self) -> bytes:
        if self._store.is_checked_by_fetch or not self.size:
            return b""
        return self._store.fetch(max(0, self.size - _TAIL_BYTES), self.size)

    def require_unchanged(self) -> None:
        """While the structure is read this is left out, and done once at the end."""
        self._is_opening = False
        with _reaching(self._url):
            if (self._store.version(), self._fetch_tail()) != (self._version, self._tail):
                raise _changed(self._url)

    def _fetch(self, start: int, count: int) -> tuple[int, bytes]:
        # The longer a run of reads has been, the more of it is likely to follow.
        ahead = min((start - self._run[0]) // 4, _MOST_AHEAD_BYTES) if start == self._run[1] else 0
        stop = min(self.size, start + max(min(count, _CACHE_BYTES // 4), ahead, _LEAST_BYTES))
        with _reaching(self._url):
            data = self._store.fetch(start, stop)
        if not self._is_opening:
            self.require_unchanged()
        if len(data) != stop - start:
            raise KerasFileError("the connection was cut. Try again.", file=self.name)
        self._pieces[start] = data
        while sum(map(len, self._pieces.values())) > _CACHE_BYTES:
            del self._pieces[next(iter(self._pieces))]
        return start, data

    def _piece_at(self, offset: int, count: int) -> tuple[int, bytes]:
        for start, data in reversed(self._pieces.items()):
            if start <= offset < start + len(data):
                self._pieces[start] = self._pieces.pop(start)
                return start, data
        return self._fetch(offset, count)

    def read_into(self, offset: int, buffer: Any) -> int:
        if self.is_closed:
            raise KerasFileError("its editor is closed. Open the file again.", file=self.name)
        view, done = memoryview(buffer).cast("B")[: max(0, self.size - offset)], 0
        with self._lock:
            while done < len(view):
                position = offset + done
                start, data = self._piece_at(position, len(view) - done)
                part = memoryview(data)[position - start :][: len(view) - done]
                view[done : done + len(part)] = part
                done += len(part)
                is_going_on = position == self._run[1]
                self._run = self._run[0] if is_going_on else position, offset + done
        return done

    def whole(self) -> bytes:
        self.read_into(0, buffer := bytearray(self.size))
        return bytes(buffer)

    def close(self) -> None:
        self.is_closed, self._pieces = True, {}
