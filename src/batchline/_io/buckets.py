"""Single requests to S3, Google and Azure buckets, through obstore. Each is a generator, for `fork_safe_client`."""

import os
import re
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from batchline._errors import require
from batchline._io import storage_options
from batchline._io.exchange import ObjectRequest, ReplyHead, RequestRefused, status_error
from batchline._io.locations import redact, scheme, signature, split_bucket
from batchline._io.no_fork import no_fork
from batchline._io.storage_options import Options, PortableProvider, Settings

if TYPE_CHECKING:
    from obstore.store import AzureStore, GCSStore, S3Store

T = TypeVar("T")

_PIECE = 2**17
_STATUS = re.compile(r"(?s)non-2xx status code: (\d+)[^:]*:?(.*)")
_TOKEN_SERVICE = re.compile(r"performing \w+ \S*(/latest/(api|meta-data)/|/computeMetadata/|[/.]oauth2|=AssumeRole)")
_LEGAL_BUT_UNREADABLE = re.compile(
    "empty path segment|illegal character sequence|Header missing|non UTF-8|Invalid last modified|non-partial response"
    "|Requested .*, got"
)
_SECRET_NAME = re.compile("secret|key|token|password|authorization|cookie|credential", re.IGNORECASE)

_stores: dict[str, "tuple[S3Store | GCSStore | AzureStore, object]"] = {}


class BeyondObstore(RequestRefused):
    """A key or a reply that is legal, but that obstore does not take."""


def get(url: str, options: Options, request: ObjectRequest) -> Generator[ReplyHead | memoryview, None, None]:
    """The reply's head, and then its body. Nothing if the object still has the request's ETag."""
    obstore = require("obstore", "remote")
    wanted: Settings = {"if_none_match": request.unless_etag} if request.unless_etag else {}
    if request.is_range:
        wanted["range"] = {"offset": request.start} if request.stop is None else (request.start, request.stop)
    result = _guarded(lambda: obstore.get(_store(url, options), split_bucket(url)[1], options=wanted), url, options)
    if result is None:
        return
    meta, start = result.meta, result.range[0] if request.is_range else None
    gzipped = result.attributes.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")
    yield ReplyHead(meta["e_tag"] or "", meta["last_modified"].timestamp(), meta["size"], start, gzipped)
    # What obstore has gathered towards a piece is lost when the body breaks.
    body = result.stream(min_chunk_size=1 if request.is_retry else _PIECE)
    while (piece := _guarded(lambda: next(body, None), url, options)) is not None:
        yield memoryview(piece)


def keys(folder: str, options: Options, deep: bool, after: str | None) -> Generator[list[str], None, None]:
    """Pages of the keys in a folder, or anywhere below it and `after` a key."""
    path = split_bucket(folder)[1]
    if not deep:
        listed = _guarded(lambda: _store(folder, options).list_with_delimiter(path), folder, options)
        yield [meta["path"] for meta in listed["objects"]] if listed else []
        return
    pages = _guarded(lambda: _store(folder, options).list(path, offset=after, chunk_size=1000), folder, options)
    while page := _guarded(lambda: next(pages or iter(()), None), folder, options):
        yield [meta["path"] for meta in page]


def presign(url: str, options: Options) -> Generator[str, None, None]:
    """A web URL that gives the object for an hour."""
    sign = require("obstore", "remote").sign
    yield (
        _guarded(lambda: sign(_store(url, options), "GET", split_bucket(url)[1], timedelta(hours=1)), url, options)
        or ""
    )


def settings_of(url: str, options: Options) -> Settings:
    with no_fork:  # under which `_store` hides variables
        return storage_options.store_settings(url, _with_signature(url, options))


def client_of(url: str, options: Options) -> Settings:
    client = storage_options.client_options(url, options)
    if any(scheme(str(value)) == "http" for name, value in settings_of(url, options).items() if "endpoint" in name):
        client = {"allow_http": True, **client}
    if scheme(url) == "gs":
        # Else Google unpacks an object that is stored with gzip, and has no ranges or length for it.
        client["default_headers"] = {"accept-encoding": "gzip", **storage_options.section(client, "default_headers")}
    return client


def _with_signature(url: str, options: Options) -> Options:
    if not (signed := signature(url)):
        return options
    others = {name: v for name, v in (options or {}).items() if storage_options.plain_name(name) != "sas_key"}
    return {**others, "sas_key": signed[1:]}


def _store(url: str, options: Options) -> "S3Store | GCSStore | AzureStore":
    """Kept, as a store holds connections, certificates and credentials, which are slow to get."""
    # obstore's default of 30 s for a whole request would end every large download.
    client = {"timeout": timedelta(days=7), **client_of(url, options)}
    root, options = split_bucket(url)[0], _with_signature(url, options)
    if (kept := _stores.get(key := repr((root, client, settings_of(url, options))))) is not None:
        return kept[0]
    config = storage_options.store_options(options)
    if isinstance(provider := config.get("credential_provider"), PortableProvider):
        config["credential_provider"] = provider.provider
    from_url = require("obstore.store", "remote").from_url
    with no_fork:  # obstore has no way to leave a variable out
        hidden = {name: os.environ.pop(name) for name in storage_options.overridden_variables(url, options)}
        try:
            store = from_url(root, client_options=client, retry_config={"max_retries": 0}, **config)
        finally:
            os.environ.update(hidden)
    if len(_stores) >= 16:
        _stores.clear()
    _stores[key] = store, options  # the options keep the addresses in `key` taken
    return store


def _guarded(step: Callable[[], T], url: str, options: Options) -> T | None:
    """Turn obstore's errors into built-in ones. They are not chained, as they may hold a signature."""
    try:
        return step()
    except (KeyboardInterrupt, SystemExit, ImportError):
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`, and would end a thread or a worker
        kind, text = type(error).__name__, str(error).split("\n\nDebug source")[0]
    if kind == "NotModifiedError":
        return None
    raise _translate(kind, text, url, options)


def _translate(kind: str, text: str, url: str, options: Options) -> Exception:
    name = redact(url)
    if kind == "PanicException":
        cause = "does a key or token end in a line break?" if "HeaderValue" in text else "obstore has panicked"
        return ValueError(f"cannot open {name} with these credentials and storage_options: {cause}")
    if status := _STATUS.search(text):
        error = status_error(url, int(status[1]), status[2])
        if _TOKEN_SERVICE.search(text) and int(status[1]) < 500 and int(status[1]) not in (408, 429):
            advice = 'give keys in storage_options, or {"skip_signature": True} for a public bucket'
            return PermissionError(f"no credentials were given out for {name} ({status[1]}); {advice}")
        return error
    for secret in _secrets(_with_signature(url, options)):
        text = text.replace(secret, "***")
    text = redact(f" {text}").strip()
    if _LEGAL_BUT_UNREADABLE.search(text):
        return BeyondObstore(f"cannot read {name}: {text}")
    if kind in ("UnauthenticatedError", "PermissionDeniedError"):
        return PermissionError(f"no credentials could be had for {name}: {text}")
    if kind in ("UnknownConfigurationKeyError", "TypeError", "ValueError", "BaseError"):
        return ValueError(f"cannot open {name} with these storage_options: {text}")
    passing = re.search("HTTP error|invalid list response|response body", text) and not re.search(
        "builder|redirect", text
    )
    return (ConnectionError if passing else RequestRefused)(f"cannot read {name}: {text}")


def _secrets(options: Options) -> list[str]:
    found = []
    for name, value in (options or {}).items():
        if isinstance(value, dict):
            found += _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            found.append(value)
    return found
