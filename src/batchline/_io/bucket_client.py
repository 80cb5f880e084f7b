"""Requests to buckets: through obstore, or as plain web requests where obstore falls short.

obstore holds the credentials of every cloud, so it goes first. But it hides `Retry-After`, takes no key with `//`,
fails on some legal headers, and would hand an Azure signature to the target of a redirect.
"""

import base64
import contextlib
import re
from collections.abc import Generator, Mapping
from typing import cast
from urllib.parse import quote, urlencode

from batchline._io import buckets, fork_safe_client, web
from batchline._io.buckets import BeyondObstore
from batchline._io.exchange import ObjectReply, ObjectRequest, Pieces, ReplyHead, RequestRefused
from batchline._io.locations import environment_prefix, redact, split_bucket
from batchline._io.retries import Retries
from batchline._io.storage_options import Options, PortableProvider, Settings, is_on, store_options

_ODD_KEY = re.compile(r"[^/]//|(^|/)\.\.?(/|$)|[\0-\x1f\x7f]")
_ABOUT_SIGNING = re.compile("secret|key|token|credential|signature|region", re.IGNORECASE)
_NEEDS_SIGNED_HEADERS = ("request_payer", "sse_customer_key_base64", "s3_express", "encryption_key")


def get(url: str, options: Options, request: ObjectRequest, throttled: bool) -> ObjectReply | None:
    """`None` if the object still has the request's ETag."""
    settings = buckets.settings_of(url, options)
    if throttled or "sas_key" in settings:
        # A bucket's policy may forbid signatures in the query.
        with contextlib.suppress(*(() if "sas_key" in settings else (PermissionError, RequestRefused))):
            if address := _web_url(url, options, settings):
                return web.get(address, buckets.client_of(url, options), request, url)
    items = fork_safe_client.run(buckets.get, url, options, request)
    try:
        head = next(items, None)
        return ObjectReply(head, cast(Pieces, items)) if isinstance(head, ReplyHead) else None
    except BeyondObstore:
        if not (address := _web_url(url, options, settings)):
            raise
    return web.get(address, buckets.client_of(url, options), request, url)


def list_keys(folder: str, options: Options, deep: bool) -> list[str]:
    """The keys in a folder, or anywhere below it."""
    found: list[str] = []
    retries = Retries(options)

    def go_on() -> None:
        for page in fork_safe_client.run(buckets.keys, folder, options, deep, found[-1] if found else None):
            found.extend(page)
            retries.progress()

    try:
        retries.call(go_on)
    except BeyondObstore:
        cloud, is_public = environment_prefix(folder), is_on(buckets.settings_of(folder, options).get("skip_signature"))
        if cloud == "AZURE_" or (cloud == "GOOGLE_" and not is_public):  # Google lists as S3 does
            raise
        return list(_s3_keys(folder, options, deep))
    return found


def _web_url(url: str, options: Options, settings: Settings) -> str | None:
    """The object's URL with a signature in its query, if these credentials can make one."""
    key, cloud = split_bucket(url)[1], environment_prefix(url)
    if any(settings.get(name) for name in _NEEDS_SIGNED_HEADERS):
        return None
    # Written so, a segment of dots is not taken for a step in the path.
    path = re.sub(r"(?<![^/])\.\.?(?![^/])", lambda dots: "%2E" * len(dots[0]), quote(key))
    if sas := settings.get("sas_key"):
        return f"{_bucket_url(url, options)}/{path}?{str(sas).lstrip('?')}"
    if is_on(settings.get("skip_signature")):
        return f"{_bucket_url(url, options)}/{path}"
    if _ODD_KEY.search(key):
        return _signed_for_s3(f"{_bucket_url(url, options)}/{path}", url, settings) if cloud == "AWS_" else None
    # With other credentials, Google and Azure sign only through a service that needs a permission of its own.
    if cloud == "AWS_" or any(re.match("service_account|(account|master|access)_key", name) for name in settings):
        return "".join(fork_safe_client.run(buckets.presign, url, options))
    return None


def _bucket_url(url: str, options: Options) -> str:
    root, settings = split_bucket(url)[0], buckets.settings_of(url, options)
    if environment_prefix(url) == "GOOGLE_":
        endpoint = str(settings.get("endpoint", "https://storage.googleapis.com"))
        return f"{endpoint.rstrip('/')}/{root.partition('//')[2]}"
    # obstore tells an address only by signing it, and any key serves for that.
    place = {name: value for name, value in store_options(options).items() if not _ABOUT_SIGNING.search(name)}
    if environment_prefix(url) == "AZURE_":
        place["account_key"] = base64.b64encode(b"-").decode()
    else:
        place |= {"access_key_id": "-", "secret_access_key": "-", "region": _region(settings)}
    signed = "".join(fork_safe_client.run(buckets.presign, f"{root}/-", place))
    return signed.partition("?")[0].removesuffix("/-")


def _region(settings: Settings) -> str:
    provider = settings.get("credential_provider")
    config = provider.config if isinstance(provider, PortableProvider) else {}
    return str(settings.get("region") or config.get("region") or settings.get("default_region") or "us-east-1")


def _signed_for_s3(address: str, url: str, settings: Settings) -> str:
    if is_on(settings.get("skip_signature")):
        return address
    try:
        from botocore import auth, awsrequest, credentials, session
    except ImportError:
        cause = "a key there has `//`, `..` or a control character, which obstore does not take"
        raise RequestRefused(f"cannot read {redact(url)}: {cause}; install botocore to read it") from None
    given: Mapping[str, object] = provider() if callable(provider := settings.get("credential_provider")) else settings
    if "access_key_id" in given:
        token = given.get("session_token") or given.get("token")
        keys = credentials.Credentials(given["access_key_id"], given.get("secret_access_key"), token)
    elif (keys := session.get_session().get_credentials()) is None:
        raise PermissionError(f"no credentials were found for {redact(url)}")
    request = awsrequest.AWSRequest("GET", address)
    auth.S3SigV4QueryAuth(keys.get_frozen_credentials(), "s3", _region(settings)).add_auth(request)
    return request.url


def _s3_keys(folder: str, options: Options, deep: bool) -> Generator[str, None, None]:
    from xml.etree import ElementTree

    settings, client = buckets.settings_of(folder, options), buckets.client_of(folder, options)
    query = {"list-type": "2", "prefix": split_bucket(folder)[1]} | ({} if deep else {"delimiter": "/"})

    def read_page() -> ElementTree.Element:
        address = f"{_bucket_url(folder, options)}?{urlencode(query, quote_via=quote)}"
        reply = web.get(_signed_for_s3(address, folder, settings), client, ObjectRequest(), folder)
        try:
            return ElementTree.fromstring(b"".join(reply.body if reply else ()))
        except ElementTree.ParseError as error:
            raise ConnectionError(f"cannot read {redact(folder)}: its listing is not XML ({error})") from None

    while True:
        page = Retries(options).call(read_page)
        yield from (key.text or "" for key in page.iterfind("{*}Contents/{*}Key"))
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token
