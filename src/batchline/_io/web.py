"""Single requests to web servers, through urllib3.

Not through obstore, which hides `Retry-After`, cannot read a chunked reply, and follows a redirect with the signed
URL as its `Referer`.
"""

import base64
import codecs
import contextlib
import email.utils
import functools
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from batchline._errors import require
from batchline._io.exchange import ObjectReply, ObjectRequest, Pieces, ReplyHead, RequestRefused, status_error
from batchline._io.locations import is_web, redact, scheme
from batchline._io.no_fork import no_fork
from batchline._io.storage_options import Settings, is_on, seconds, section

if TYPE_CHECKING:
    import urllib3

T = TypeVar("T")

_PIECE = 2**18
_MOST_REDIRECTS = 10
_FOR_ANY_ORIGIN = ("accept", "accept-encoding", "user-agent", "range", "if-none-match")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_RATE_LIMIT_RESET = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # the IETF's RateLimit header, as the Hub sends it


def get(url: str, client: Settings, request: ObjectRequest, name: str) -> ObjectReply | None:
    """`None` if the object still has the request's ETag. Errors call it `name`."""
    return reply_of(send(url, client, request, name)[0], client, name)


def send(url: str, client: Settings, request: ObjectRequest, name: str) -> "tuple[urllib3.BaseHTTPResponse, str]":
    """The response to a GET, and the URL that gave it. The user's headers go only to the origin of `url`."""
    headers = {"user-agent": str(client.get("user_agent", "batchline"))} | _default_headers(client)
    if request.is_range:
        headers["range"] = f"bytes={request.start}-{'' if request.stop is None else request.stop - 1}"
    if request.unless_etag:
        headers["if-none-match"] = request.unless_etag
    allow_http = is_on(client.get("allow_http", scheme(url) == "http"))
    for _ in range(_MOST_REDIRECTS + 1):
        if not is_web(url) or (scheme(url) == "http" and not allow_http):
            raise RequestRefused(f"cannot read {redact(name)}: {redact(url)} is not https, and allow_http is off")
        url, login = _split_login(url)
        headers |= login
        response = _guarded(functools.partial(_open, url, client, headers), name)
        location = response.get_redirect_location()
        if not location and (response.status < 300 or (response.status == 304 and request.unless_etag)):
            return response, url
        text = _short_body(response)
        if not location:
            code = response.headers.get("x-error-code") or response.headers.get("x-ms-error-code", "")
            raise status_error(name, response.status, text, code, _asked_wait(response.headers))
        # A header's bytes come as Latin-1.
        target = urljoin(url, re.sub(r"[\x80-\xff]", lambda byte: f"%{ord(byte[0]):02X}", location))
        if origin(target) != origin(url):
            headers = {key: value for key, value in headers.items() if key in _FOR_ANY_ORIGIN}
        url = target
    raise RequestRefused(f"cannot read {redact(name)}: it redirects over {_MOST_REDIRECTS} times")


def reply_of(response: "urllib3.BaseHTTPResponse", client: Settings, name: str) -> ObjectReply | None:
    if response.status == 304:
        _short_body(response)
        return None
    headers, start, size = response.headers, None, response.length_remaining
    if response.status == 206:
        if not (part := _CONTENT_RANGE.match(headers.get("content-range", ""))):
            _close(response)
            raise RequestRefused(f"cannot read {redact(name)}: its server sent a part with no Content-Range")
        start, size = int(part[1]), None if part[2] == "*" else int(part[2])
    elif size is None and not response.chunked:
        _close(response)
        cause = "its server sends neither Content-Length nor chunks, so a cut could not be told from the end"
        raise RequestRefused(f"cannot read {redact(name)}: {cause}")
    modified = _timestamp(headers.get("last-modified", ""))
    gzipped = headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")
    return ObjectReply(
        ReplyHead(headers.get("etag", ""), modified, size, start, gzipped), _body(response, client, name)
    )


def origin(url: str) -> tuple[str, str]:
    host = urlsplit(url).netloc.rpartition("@")[2].lower()
    return scheme(url), host.removesuffix(":443" if scheme(url) == "https" else ":80")


def _body(response: "urllib3.BaseHTTPResponse", client: Settings, name: str) -> Pieces:
    deadline = time.monotonic() + seconds("timeout", client.get("timeout", "365d"))
    try:
        # read1 gives what has come, so no byte before a break is lost.
        while piece := _guarded(lambda: response.read1(_PIECE), name):
            yield piece
            if time.monotonic() > deadline:
                raise ConnectionError(f"cannot read {redact(name)}: the request passed its timeout")
    finally:
        _close(response)


def _short_body(response: "urllib3.BaseHTTPResponse") -> str:
    """Read a reply that is not the object, so that its connection can be used again."""
    try:
        return _guarded(lambda: response.read(2**14), "").decode(errors="replace")
    except ConnectionError:
        return ""
    finally:
        _close(response)


def _close(response: "urllib3.BaseHTTPResponse") -> None:
    if response.length_remaining == 0:
        response.drain_conn()
    response.close()
    response.release_conn()


@functools.cache
def _urllib3() -> ModuleType:
    with no_fork:
        codecs.lookup("idna")  # which the first connection would import
        return require("urllib3", "remote")


def _guarded(step: Callable[[], T], name: str) -> T:
    """Turn urllib3's errors into built-in ones. They are not chained, as they may hold a signature."""
    errors = _urllib3().exceptions
    failure: Exception
    try:
        return step()
    except errors.LocationValueError:
        failure = ValueError(f"{redact(name)}, its proxy or the place that it redirects to is not a valid URL")
    except errors.HTTPError as error:
        cause = error.args[-1] if isinstance(error.args[-1], Exception) else error.__cause__ or error
        kind = RequestRefused if isinstance(cause, ssl.SSLCertVerificationError) else ConnectionError
        failure = kind(f"cannot read {redact(name)}: {type(cause).__name__}: {redact(f' {cause}').strip()[:200]}")
    raise failure


def _open(url: str, client: Settings, headers: dict[str, str]) -> "urllib3.BaseHTTPResponse":
    limit = seconds("timeout", client.get("timeout", "365d"))
    connect, read = (min(seconds(key, client[key]), limit) for key in ("connect_timeout", "read_timeout"))
    certificates = (_text(client.get(key, "")) for key in ("root_certificate", "proxy_ca_certificate"))
    pool = _pool(
        os.getpid(),  # a forked process must not share its parent's connections
        _proxy(url, client),
        scheme(url) == "https" and (os.environ.get("SSL_CERT_FILE", ""), "\n".join(certificates).strip()),
        not is_on(client.get("allow_invalid_certificates")),
        int(str(client.get("pool_max_idle_per_host", 32))) or 1,
    )
    return pool.urlopen(
        "GET",
        url.partition("#")[0],
        headers=headers,
        timeout=_urllib3().Timeout(connect=connect, read=read),
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )


@functools.lru_cache(16)
def _pool(process: int, proxy: str, tls: tuple[str, str] | bool, verify: bool, size: int) -> "urllib3.PoolManager":
    library = _urllib3()
    context = None
    if isinstance(tls, tuple):  # once, and only for https: loading the system's certificates is slow
        with no_fork:
            context = ssl.create_default_context()
        if tls[1]:
            context.load_verify_locations(cadata=tls[1])
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    options = {"num_pools": 32, "maxsize": size, "ssl_context": context, "cert_reqs": "REQUIRED" if verify else "NONE"}
    if not proxy:
        return library.PoolManager(**options)
    proxy, login = _split_login(proxy if scheme(proxy) else f"http://{proxy}")
    headers = {f"proxy-{key}": value for key, value in login.items()}
    return library.ProxyManager(proxy, proxy_headers=headers, proxy_ssl_context=context, **options)


def _proxy(url: str, client: Settings) -> str:
    proxies = urllib.request.getproxies_environment()
    if "proxy_url" in client:
        proxies = {"all": str(client["proxy_url"]), "no": str(client.get("proxy_excludes", ""))}
    if urllib.request.proxy_bypass_environment(origin(url)[1], proxies):  # type: ignore[attr-defined]
        return ""
    return proxies.get(scheme(url)) or proxies.get("all", "")


def _default_headers(client: Settings) -> dict[str, str]:
    given = {key.lower(): value for key, value in section(client, "default_headers").items()}
    # http.client writes text as Latin-1, and servers expect UTF-8.
    headers = {key: (v if isinstance(v, bytes) else str(v).encode()).decode("latin-1") for key, v in given.items()}
    if broken := [key for key, value in headers.items() if re.search("[\r\n\0]", value)]:
        raise ValueError(f"the header {broken[0]!r} holds a line break; does a key or token end in one?")
    return headers


def _split_login(url: str) -> tuple[str, dict[str, str]]:
    """A URL without its user and password, and the header that carries them."""
    login, found, _ = urlsplit(url).netloc.rpartition("@")
    if not found:
        return url, {}
    secret = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
    return url.replace(f"{login}@", "", 1), {"authorization": f"Basic {secret}"}


def _asked_wait(headers: Mapping[str, str]) -> float:
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        return float(asked)
    if until := _timestamp(asked):
        return max(until - (_timestamp(headers.get("date", "")) or time.time()), 0)  # by the server's own clock
    reset = _RATE_LIMIT_RESET.search(headers.get("ratelimit", ""))
    return float(reset[1]) + 1 if reset else 0.0


def _timestamp(date: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if parts := email.utils.parsedate_tz(date):
            return float(email.utils.mktime_tz(parts))
    return 0.0


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
