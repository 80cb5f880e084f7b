"""Datasets on the Hugging Face Hub: `hf://datasets/owner/name[@revision]/path`.

The Hub limits the requests of an address or account. So a machine asks once for a commit and its files, and a process
asks once for where a file lies, and then reads from there until that signed URL expires.
"""

import contextlib
import gzip
import json
import os
import re
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, urljoin

from batchline._io import locks, web
from batchline._io.atomic import save_if_possible
from batchline._io.exchange import ObjectReply, ObjectRequest, RangeRefused, RequestRefused
from batchline._io.folders import cache_root, hashed
from batchline._io.locations import split_hub
from batchline._io.retries import Retries
from batchline._io.storage_options import Options, Settings, client_options, hub_endpoint, section

_NEXT_PAGE = re.compile(r'<([^>]*)>[^,]*rel="?next')
_SHARED_SECONDS = 60
_MOST_SIGNED = 4096

_signed: dict[str, str] = {}  # where the Hub last sent us for each file
_commit_times: dict[str, float] = {}  # of the answers that this process has used


def get(url: str, options: Options, request: ObjectRequest) -> ObjectReply | None:
    """`None` if the file still has the request's ETag."""
    place, client = split_hub(url), _client(options)
    address = (
        f"{hub_endpoint(options)}/datasets/{place.repo}/resolve/{quote(place.revision, safe='')}/{quote(place.path)}"
    )
    key = f"{address}\n{client}"
    if signed := _signed.get(key):
        is_elsewhere = web.origin(signed) != web.origin(address)
        try:
            return web.get(signed, client | {"default_headers": {}} if is_elsewhere else client, request, url)
        except RangeRefused:
            raise
        except (PermissionError, FileNotFoundError, RequestRefused):  # it has expired
            _signed.pop(key, None)
    response, final = web.send(address, client, request, url)
    if place.is_pinned and final != address:
        if len(_signed) >= _MOST_SIGNED:
            _signed.clear()
        _signed[key] = final
    return web.reply_of(response, client, url)


def commit_of(repo: str, revision: str, options: Options) -> str:
    """The commit that a branch or tag names now. Ranks that start together on a machine share one answer."""
    address = f"{hub_endpoint(options)}/api/datasets/{repo}/revision/{quote(revision, safe='')}?expand=sha"
    name = f"hf://datasets/{repo}@{revision}"

    def ask() -> list[str]:
        answer = _read_json(address, options, name)[0]
        if not isinstance(answer, dict) or not re.fullmatch("[0-9a-f]{40}", str(answer.get("sha"))):
            raise RequestRefused(f"cannot read {name}: the Hub's answer names no commit; is HF_ENDPOINT right?")
        return [answer["sha"]]

    since = max(_commit_times.get(address, _process_start()), time.time() - _SHARED_SECONDS)
    (commit,), _commit_times[address] = _shared(address, options, ask, since)
    return commit


def list_files(folder: str, options: Options, deep: bool) -> list[str]:
    """The paths of the files in a pinned folder, or anywhere below it. The dataset's own list may be cut short."""
    place = split_hub(folder)
    below = f"/{quote(place.path.strip('/'), safe='')}".rstrip("/")
    first = f"{hub_endpoint(options)}/api/datasets/{place.repo}/tree/{place.revision}{below}?recursive={deep}"

    def ask() -> list[str]:
        found, address = [], first
        while address:
            if web.origin(address) != web.origin(first):  # a mirror may link to the Hub itself
                address = first.partition("?")[0] + "?" + address.partition("?")[2]
            entries, address = _read_json(address, options, folder)
            if not isinstance(entries, list) or not all(isinstance(e, dict) and "path" in e for e in entries):
                raise RequestRefused(f"cannot read {folder}: the Hub's answer lists no files; is HF_ENDPOINT right?")
            found += [str(entry["path"]) for entry in entries if entry.get("type") == "file"]
        return found

    return _shared(first, options, ask, 0)[0]


def _client(options: Options) -> Settings:
    client = client_options("", options)
    if token := _token(options):
        client["default_headers"] = {"authorization": f"Bearer {token}", **section(client, "default_headers")}
    return client


def _token(options: Options) -> str:
    """From where `huggingface_hub` takes it, which is too heavy to import and would retry by itself."""
    if (token := (options or {}).get("token")) not in (None, True):
        return str(token or "").strip()
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    with contextlib.suppress(OSError):
        return Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text().strip()
    return ""


def _read_json(address: str, options: Options, name: str) -> tuple[object, str]:
    """An answer of the Hub's API, and the address of its next page, if it has one."""
    client = _client(options)

    def attempt() -> tuple[object, str]:
        response, final = web.send(address, client, ObjectRequest(), name)
        reply, link = web.reply_of(response, client, name), _NEXT_PAGE.search(response.headers.get("link", ""))
        try:
            return json.loads(b"".join(reply.body if reply else ())), urljoin(final, link[1]) if link else ""
        except (ValueError, RecursionError):
            raise ConnectionError(f"cannot read {name}: the Hub's answer is not JSON") from None

    return Retries(options).call(attempt)


def _shared(address: str, options: Options, ask: Callable[[], list[str]], since: float) -> tuple[list[str], float]:
    """An answer that a process on this machine got after `since`, or else a new one; and its time."""
    path = os.path.join(cache_root(None), "hub", hashed(f"{address}\n{_token(options)}"))
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ValueError, EOFError, zlib.error):  # gzip, for its checksum
            os.makedirs(os.path.dirname(path), exist_ok=True)
            held.enter_context(locks.own(f"{path}.lock"))
            answer, when = json.loads(gzip.decompress(Path(path).read_bytes()))
            if since < when <= time.time():
                return answer, when
        answer, when = ask(), time.time()
        save_if_possible(path, gzip.compress(json.dumps([answer, when]).encode()))
        return answer, when


def _process_start() -> float:
    if sys.platform != "linux":
        return time.time()
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
