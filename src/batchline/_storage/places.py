"""What kind of place a URL names, and how it may be shown."""

import re
from urllib.parse import unquote, urlsplit

_WEB = ("http", "https")
_STORES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_URL = re.compile(r"""([A-Za-z][A-Za-z0-9+.-]{0,15}://)(?:([^/?\s]*)@)?([^?\s]*)(?:\?[^\s'"]*)?""")
_SECRET_ARGUMENT = re.compile(
    r"""(?ix) ( authorization:\s*(?:\w+\s+)? | bearer\s+ | (?:^|\s)(?:-u|--user)[\s=]+['"]?
              | (?:token|secret|password|key|cookie)\w{0,20}(?:=|:\s*) | --[\w-]{0,20}(?:token|secret|password|key)\s+
              ) ['"]? [^\s'"]+"""
)


def scheme(url: str) -> str:
    found = _SCHEME.match(url)
    return found[1].lower() if found else ""


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_web(url: str) -> bool:
    return scheme(url) in _WEB


def is_remote(url: str) -> bool:
    kind = scheme(url)
    if kind in ("", "file") or is_pipe(url):
        return False
    if kind not in _WEB + _STORES:
        raise ValueError(f"cannot read {redact(url)}: use a path, or an http(s)://, s3://, gs:// or az:// URL")
    return True


def local_path(url: str) -> str:
    return unquote(urlsplit(url).path) if scheme(url) == "file" else url


def redact(text: str) -> str:
    """A URL, command or message without the passwords and query strings of its URLs, which may be signatures."""
    if is_pipe(text):
        text = _SECRET_ARGUMENT.sub(r"\1***", text)
    elif "://" not in text:
        return text
    elif scheme(text):
        text = text.partition("?")[0]
    # In abfs://container@account, what stands before the @ is no secret.
    return _URL.sub(lambda url: url[1] + (f"{url[2]}@" if url[2] and "abfs" in url[1] else "") + url[3], text)
