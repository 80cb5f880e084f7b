"""What kind of place a URL names, and how it may be shown."""

import errno
import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_WEB = ("http", "https")
_AZURE = ("az", "azure", "abfs", "abfss")
_STORES = ("s3", "s3a", "gs", "hf", *_AZURE)
_HUB = re.compile(r"(?is)hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
URL_AS_PATH = re.compile(r"(https?|s3|gs|az|hf):/[^/]")  # pathlib drops one of the slashes
_URL = re.compile(r"""([A-Za-z][A-Za-z0-9+.-]{0,15}://)(?:([^/?\s]*)@)?([^?\s]*)(?:\?[^\s'"]*)?""")
# Also one that holds a / or ?, as keys in base 64 do. Digits alone after the colon are a port.
_LOGIN = re.compile(r"""(?<=://)[^/?\s:@\[]*:(?!\d*[/?#])[^\s@'"]*@""")
_COOKIES = re.compile(r"""(?i)(cookie:\s*)[^'"]+""")
_SECRET_ARGUMENT = re.compile(
    r"""(?ix) ( authorization:\s*(?:\w+\s+)? | bearer\s+ | (?:^|\s)(?:-u|--user|--cookie)[\s=]+['"]?
              | \s-u(?=\S+:) | \s-b\s*(?=\S+=) | sshpass\s+-p\s*
              | (?:token|secret|pass|key|cookie)\w{0,20}(?:=|:\s*) | --[\w-]{0,20}(?:token|secret|password|key)\s+
              ) ['"]? [^\s'"]+"""
)


class HubPath(NamedTuple):
    repo: str
    revision: str
    path: str

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision))


def scheme(url: str) -> str:
    found = _SCHEME.match(url)
    return found[1].lower() if found else ""


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_web(url: str) -> bool:
    return scheme(url) in _WEB


def is_hub(url: str) -> bool:
    return scheme(url) == "hf"


def is_remote(url: str) -> bool:
    kind = scheme(url)
    if kind in ("", "file") or is_pipe(url):
        return False
    if kind not in _WEB + _STORES:
        raise ValueError(f"cannot read {redact(url)}: use a path, or an http(s)://, s3://, gs://, az:// or hf:// URL")
    return True


def check_url(url: str) -> None:
    """Refuse an unknown scheme, and a password that would not be sent."""
    if is_remote(url) and "@" in url and (login := _LOGIN.match(url, url.index("://") + 3)):
        if not is_web(url):
            raise ValueError(f"the keys for {redact(url)} belong in storage_options, and not in the URL")
        if re.search("[/?#]", login[0]):
            raise ValueError(f"the password in {redact(url)} must be quoted: urllib.parse.quote(password, safe='')")


def signature(url: str) -> str:
    """An Azure URL's shared access signature, with its "?". It holds for the objects beside it too."""
    return "".join(url.partition("?")[1:]) if scheme(url) in _AZURE else ""


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket's URL and the key. Only in an Azure URL does "?" open a query, and "#" is always part of the key."""
    kind, _, place = url.removesuffix(signature(url)).partition("://")
    bucket, _, key = place.partition("/")
    return f"{kind}://{bucket}", key


def split_hub(url: str) -> HubPath:
    if not (found := _HUB.fullmatch(url)) or ".." in url.split("/"):
        raise ValueError(f"expected hf://datasets/owner/name/path, or …/name@revision/path, not {redact(url)}")
    revision = unquote(found[2] or "main")
    return HubPath(found[1], "refs/convert/parquet" if revision == "~parquet" else revision, found[3] or "")


def environment_prefix(url: str) -> str:
    """What the names of a store's environment variables start with. A web URL has none."""
    return "AZURE_" if (kind := scheme(url)) in _AZURE else {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"}.get(kind, "")


def local_only(given: "str | bytes | os.PathLike[str]") -> str:
    """A path with its `~` expanded, for the sources that take no URL."""
    if URL_AS_PATH.match(path := os.fsdecode(given)) and not os.path.exists(path):
        path = path.replace(":/", "://", 1)
    if scheme(path):
        cure = "give its path without file://" if scheme(path) == "file" else "download or mount it, and give its path"
        text = f"Only a local path works here: {cure} (Shards, Stream.shards and Table read URLs)"
        raise FileNotFoundError(errno.ENOENT, text, redact(path))
    return os.path.expanduser(path)


def shown(value: object) -> str:
    """For an error about a value that may hold a URL."""
    return redact(repr(value)[:2000])[:200]


def local_path(url: str) -> str:
    return unquote(urlsplit(url).path) if scheme(url) == "file" else url


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A key that sorts part-10 after part-9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def redact(text: str) -> str:
    """A URL, command or message without the passwords and query strings of its URLs, which may be signatures."""
    if "@" in text:
        text = _LOGIN.sub("", text)
    if is_pipe(text):
        text = _SECRET_ARGUMENT.sub(r"\1***", _COOKIES.sub(r"\1***", text))
    elif "://" not in text:
        return text
    elif scheme(text):
        text = text.partition("?")[0]
    # In abfs://container@account, what stands before the @ is no secret.
    return _URL.sub(lambda url: url[1] + (f"{url[2]}@" if url[2] and "abfs" in url[1] else "") + url[3], text)
