"""Requests to web servers and object stores, through obstore. Each is a generator, so that `relay` can run it."""

import base64
import os
import random
import re
import time
from collections.abc import Generator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

from batchline._errors import require
from batchline._io.folders import hashed
from batchline._io.locations import environment_prefix, is_web, redact, scheme, signature

# obstore's default of 30 s for a whole request would end every large download; a stalled one is ended instead.
_CLIENT = {
    "timeout": timedelta(days=7),
    "read_timeout": timedelta(seconds=60),
    "connect_timeout": timedelta(seconds=10),
}
# Given any client option, obstore forgets those that it has read from the environment, so we read them too.
_CLIENT_NAME = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_|pool_idle_)?timeout|http1_only|user_agent|randomize_addresses"
    r"|http2_(only|keep_alive_(interval|timeout|while_idle))|pool_max_idle_per_host|proxy_(url|ca_certificate|excludes)"
)
# With obstore's own waits, all ten retries can be spent in two seconds.
_RETRY = {"max_retries": 10, "backoff": {"init_backoff": timedelta(milliseconds=200), "base": 3}}
WEB_OPTIONS = ("client_options", "retry_config")
_PIECE = 2**17
_NOT_OBSTORES = (GeneratorExit, KeyboardInterrupt, SystemExit, ImportError)
_PLAIN_ADDRESS = re.compile(r"(\w+://[^/?#]+)/((?:\w[\w.-]*/)*\w[\w.-]*)", re.ASCII)
_SECRET_NAME = re.compile("secret|key|token|password|authorization|cookie|credential", re.IGNORECASE)

_stores: dict[str, tuple[Any, object]] = {}


def get(url: str, options: Mapping[str, Any], known: str | None) -> Generator[Any, None, None]:
    """The object's version and size, then its bytes in pieces. Gives nothing if its version is still `known`."""
    obstore = require("obstore", "remote")
    retries = _retry_config(options)["max_retries"]
    etag = known.split("\n")[0] if known else ""
    version, done, failures = None, 0, 0
    while True:
        body = None
        try:
            store, path = _store(url, options)
            # Not HEAD first: a presigned URL allows only GET.
            result = obstore.get(store, path, options={"if_none_match": etag} if etag and not version else None)
            meta = result.meta
            found = _version(meta)
            if version is None:
                if found == known:
                    return
                version = found
                yield version, meta["size"]
            elif found != version:
                raise OSError(f"{redact(url)} changed while it was being read")
            # obstore resumes a broken body only by ETag and range. Otherwise the object is read again up to there.
            skip, body = done, result.stream(min_chunk_size=_PIECE)
            for piece in body:
                view = memoryview(piece)[skip:]
                skip -= len(piece) - len(view)
                if view:
                    done, failures = done + len(view), 0
                    yield view
            if done != meta["size"]:
                raise OSError(f"{redact(url)} has {done} bytes, but its server announced {meta['size']}")
            return
        except obstore.exceptions.NotModifiedError:
            return
        except _NOT_OBSTORES:
            raise
        except BaseException as error:
            failure = _translate(error, url, options)
        # Raised out here, so that the original, which may hold a signature, is not its context.
        if body is None or type(failure) is not ConnectionError or (failures := failures + 1) > retries:
            raise failure
        time.sleep(random.SystemRandom().uniform(0.5, 1) * min(0.1 * 2**failures, 15))


def get_range(url: str, options: Mapping[str, Any], start: int, stop: int) -> Generator[Any, None, None]:
    """The object's version and size, then the bytes from `start` to `stop`."""
    obstore = require("obstore", "remote")
    try:
        result = obstore.get(*_store(url, options), options={"range": (start, stop)})
        yield _version(result.meta), result.meta["size"]
        yield bytes(result.bytes())
        return
    except _NOT_OBSTORES:
        raise
    except BaseException as error:
        failure = _translate(error, url, options)
    raise failure


def identity(url: str, options: Mapping[str, Any]) -> str:
    settings = [*_variables(url).items(), *options.items(), *options.get("config", {}).items()]
    places = [f"{name}={value}" for name, value in settings if re.search("endpoint|base_url|account_name", name)]
    return "" if is_web(url) else hashed(repr(sorted(places)))


def _version(meta: Any) -> str:
    return f"{meta['e_tag'] or ''}\n{meta['e_tag'] or meta['last_modified'].timestamp()}\n{meta['size']}"


def keys(folder: str, options: Mapping[str, Any], deep: bool) -> Generator[Any, None, None]:
    """The names of the objects in a folder, from there on."""
    obstore = require("obstore", "remote")
    try:
        store, path = _store(folder, options)
        pages = obstore.list(store, path, chunk_size=1000) if deep else [store.list_with_delimiter(path)["objects"]]
        for page in pages:
            yield [meta["path"][len(path) :] for meta in page]
        return
    except _NOT_OBSTORES:
        raise
    except BaseException as error:
        failure = _translate(error, folder, options)
    raise failure


def is_telling(version: str) -> bool:
    """False if the server sent neither an ETag nor a date, so that a change could go unseen."""
    return not version.startswith("\n0.0\n")


def _retry_config(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**_RETRY, **(options.get("retry_config") or {})}


def _store(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    rest = {**options, "retry_config": _retry_config(options)}
    variables = _variables(url)
    inherited = {name: value for name, value in variables.items() if _CLIENT_NAME.fullmatch(name)}
    client = {**_CLIENT, **inherited, **(rest.pop("client_options", None) or {})}
    if is_web(url):
        # The other options are for buckets, which one shard list may name beside web addresses.
        rest = {"retry_config": rest["retry_config"]}
        client = {"allow_http": scheme(url) == "http", **client}
        url, client = _with_login(url, client)
        if (plain := _PLAIN_ADDRESS.fullmatch(url)) is None:  # a store would drop its query, or quote its path anew
            return _new_store(url, client, rest), ""
        root, path = plain.groups()
    else:
        endpoints = [value for name, value in variables.items() if "endpoint" in name or name == "base_url"]
        settings = (*rest.values(), *rest.get("config", {}).values(), *endpoints)
        if any(scheme(str(value)) == "http" for value in settings):
            client = {"allow_http": True, **client}
        kind, _, place = url.partition("://")
        bucket, _, path = place.partition("/")
        root = f"{kind}://{bucket}"
        if signature(url):
            path, _, rest["sas_key"] = path.partition("?")
    # A store holds connections, certificates and credentials, which are slow to get.
    if (store := _stores.get(key := repr((root, client, rest, variables)))) is None:
        if len(_stores) >= 16:
            _stores.clear()
        store = _stores[key] = (_new_store(root, client, rest), rest)  # `rest` keeps the addresses in `key` taken
    return store[0], path


def _variables(url: str) -> dict[str, str]:
    """The environment's settings for this kind of store, by obstore's names for them."""
    if not (prefix := environment_prefix(url)):
        return {}
    return {name.removeprefix(prefix).lower(): os.environ[name] for name in os.environ if name.startswith(prefix)}


def _with_login(url: str, client: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Move the user and password of a web URL, which obstore would not send, into a header."""
    login, found, _ = urlsplit(url).netloc.rpartition("@")
    if not found:
        return url, client
    secret = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
    headers = {name.lower(): value for name, value in client.get("default_headers", {}).items()}
    return url.replace(f"{login}@", "", 1), client | {"default_headers": headers | {"authorization": f"Basic {secret}"}}


def _new_store(root: str, client: dict[str, Any], rest: dict[str, Any]) -> Any:
    stores = require("obstore.store", "remote")
    # `from_url` would sign requests to the web hosts of Amazon and Azure.
    return (stores.HTTPStore.from_url if is_web(root) else stores.from_url)(root, client_options=client, **rest)


def _translate(error: BaseException, url: str, options: Mapping[str, Any]) -> BaseException:
    """A built-in exception that names the URL and holds no secret."""
    kind, name = type(error).__name__, redact(url)
    if kind == "PanicException":  # obstore's, which is no `Exception` and so would end a thread or a worker
        cause = "does a key or token end in a line break?" if "HeaderValue" in str(error) else "obstore has panicked"
        return ValueError(f"cannot open {name} with these credentials and storage_options: {cause}")
    if not isinstance(error, Exception) or str(error).startswith(name):
        return error
    if kind in ("FileNotFoundError", "NotFoundError"):
        return FileNotFoundError(f"{name} was not found (404)")
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        status = 403 if kind == "PermissionDeniedError" else 401
        return PermissionError(f"access to {name} was refused ({status}); check the credentials or the signature")
    # The server's own words follow its status, and may repeat the request.
    text = re.sub(r"(?s)(status code: \d+[^:]*):.*", r"\1", str(error).split("\n\nDebug source")[0])
    place = urlsplit(url)
    secrets = [place.query, place.password, *(value for _, value in parse_qsl(place.query) if len(value) > 7)]
    for secret in filter(None, [*secrets, *_secrets(options)]):
        text = text.replace(secret, "***")
    text = redact(f" {text}").strip()
    if kind in ("UnknownConfigurationKeyError", "InvalidPathError", "TypeError", "ValueError", "BaseError"):
        return ValueError(f"cannot open {name} with these storage_options: {text}")
    return ConnectionError(f"cannot read {name}: {text}")


def _secrets(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            found += _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            found.append(value)
    return found
