"""Every way to read remote data, against a server that misbehaves."""

import contextlib
import email.utils
import gzip
import json
import os
import pickle
import random
import ssl
import time
import traceback
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from hub_server import Hub
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from shard_server import Server, clear_environment, serving
from support import run_script
from tar_making import archive, member, numbered

import batchline as bl
from batchline._io import remote, retries
from batchline._io.storage_options import portable

QUICK = {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=1), "base": 1}}
KEYS = {"access_key_id": "mine", "secret_access_key": "SECRET"}
EMULATOR = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
STORES = {
    "web": lambda at: (f"{at}/box", {}),
    "s3": lambda at: ("s3://box", {"endpoint": at, **KEYS}),
    "gs": lambda at: ("gs://box", {"base_url": at, "skip_signature": True}),
    "gs-key": lambda at: ("gs://box", {"service_account_key": json.dumps({**EMULATOR, "gcs_base_url": at})}),
    "az": lambda at: ("az://box", {"endpoint": at, "account_name": "me", "account_key": "U0VDUkVU"}),
    "az-sas": lambda at: ("az://box", {"endpoint": at, "account_name": "me", "sas_key": "sv=1&sig=SECRET"}),
}


def filler(value):
    return random.Random(value).randbytes(100_000)


def as_tar(value):
    return archive(member("a.cls", b"%d" % value), member("a.bin", filler(value)))


def as_json(**content):
    return json.dumps({**content, "notes": filler(str(content)).hex()}).encode()


def only_sample(samples):
    ((label, content),) = samples
    assert content == filler(label)
    return label


def by_ranges(url, options):
    found = remote.stat(url, options)
    if found.ranges:
        content = b"".join(remote.read_range(url, options, *part, found.tag) for part in [(0, 9), (9, found.size)])
    else:
        content = b"".join(remote.download(url, options).pieces)
    return next(value for value in (1, 2) if content == filler(value))


# The object, how it holds a value, and how a source gets that back.
SOURCES = {
    "Shards": ("a.tar", as_tar, lambda u, o: only_sample(bl.Shards(u, "cls bin", counts=1, storage_options=o))),
    "Stream": (
        "a.tar",
        as_tar,
        lambda u, o: only_sample(bl.Stream.shards(u, storage_options=o).read_tars().decode().to_tuple("cls bin")),
    ),
    "list": (
        "list.json",
        lambda value: as_json(shardlist=[{"url": "a.tar", "nsamples": value}]),
        lambda u, o: len(bl.Shards(u, storage_options=o)),
    ),
    "stats": (
        "00_stats.json",
        lambda value: as_json(successes=value),
        lambda u, o: len(bl.Shards(u.replace("_stats.json", ".tar"), storage_options=o)),
    ),
    "ranges": ("a.bin", filler, by_ranges),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    clear_environment(monkeypatch, tmp_path)
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path))
    with serving() as running:
        running.cleanup = contextlib.ExitStack()
        with running.cleanup:
            yield running


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: 1 + sum(slept)))
    return slept


class Case:
    """One source that reads one object, which holds the value 1, from one kind of store."""

    def __init__(self, server, store, source):
        name, self._make, self._read = SOURCES[source]
        if store == "hf":  # whose redirects lead to the server
            hub = server.cleanup.enter_context(serving(Hub(server)))
            root = f"hf://datasets/me/box@{hub.commit('me/box', {}, folder='box')}"
            options = {"endpoint": hub.url, "token": "SECRET"}
        else:
            root, options = STORES[store](server.url)
        self.server, self.store, self.source = server, store, source
        self.url, self.path, self.options = f"{root}/{name}", f"box/{name}", {**options, "retry_config": QUICK}
        self.faults = server.faults[self.path]
        self.put(1)

    def put(self, value):
        self.server.files[self.path] = self._make(value)

    def read(self, **options):
        return self._read(self.url, self.options | options)


@pytest.fixture(params=[*((store, source) for store in ("web", "s3") for source in SOURCES)]
    + [(store, "Stream") for store in ("gs", "az", "az-sas", "hf")], ids="-".join)  # fmt: skip
def case(request, server):
    return Case(server, *request.param)


@pytest.fixture(params=STORES)
def shard(request, server):
    return Case(server, request.param, "Shards")


@pytest.mark.parametrize("faults", [[500, 502, 408], ["drop", 429, 503]], ids=str)
def test_a_passing_fault_is_retried(case, faults):
    case.faults += faults
    assert case.read() == 1


def test_a_lasting_fault_is_retried_ten_times(case, waits):
    case.faults += [500, 500, "drop", "drop", 429] * 20
    with pytest.raises(ConnectionError, match=f"{case.url}.*after try 11"):
        case.read(retry_config={})
    assert len(case.server.requests) == 11
    assert waits[0] <= 0.2 < waits[1] < waits[3]
    assert 7.5 <= waits[-1] <= 15


def test_silence_is_retried_like_any_other_fault(shard):
    shard.faults += ["silence", "stall", "silence"]
    assert shard.read(client_options={"read_timeout": "100ms"}) == 1


def test_a_retry_timeout_ends_the_retries_early(shard, waits):
    shard.faults += [500] * 99
    with pytest.raises(ConnectionError, match="500"):
        shard.read(retry_config={"retry_timeout": timedelta(seconds=3)})
    assert 1 < sum(waits) <= 3


@pytest.mark.parametrize(
    ("status", "header"),
    [
        (429, lambda: {"Retry-After": 200}),
        (503, lambda: {"Retry-After": email.utils.formatdate(time.time() + 202, usegmt=True)}),
        (429, lambda: {"RateLimit": '"api";r=0;t=200'}),
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept(shard, waits, status, header, caplog):
    shard.faults += [lambda _: (status, header()) if sum(waits) < 200 else None] * 9
    assert shard.read() == 1
    assert 200 <= sum(waits) < 204
    assert "waiting 20" in caplog.text


def test_a_wait_of_hours_is_refused(shard, waits):
    shard.faults += [(429, {"Retry-After": 86400})] * 9
    with pytest.raises(ConnectionError, match=r"429.*asks to wait 86,400 s"):
        shard.read()
    assert sum(waits) < 1


@pytest.mark.parametrize("headers", [{}, {"ETag": None}, {"ETag": 'W/"weak"'}], ids=["etag", "date", "weak"])
def test_a_body_that_keeps_breaking_goes_on_while_it_makes_progress(case, headers):
    case.server.headers, case.server.most_bytes = headers, 17_000
    assert case.read() == 1
    if not headers:
        starts = [int(heard.get("Range", "bytes=0-")[6:].partition("-")[0]) for heard in case.server.heard]
        assert starts[-1] - starts[-2] == 17_000


@pytest.mark.parametrize("lacks", ["ranges", "etags"])
def test_a_broken_body_is_read_again_where_it_cannot_go_on(case, lacks):
    setattr(case.server, lacks, False)
    case.faults += ["cut"] * 3
    assert case.read() == 1


def test_a_body_that_makes_no_progress_is_given_up(shard):
    shard.server.ranges, shard.server.most_bytes = False, 17_000
    with pytest.raises(ConnectionError, match=shard.url):
        shard.read()


@pytest.mark.parametrize(
    ("headers", "ranges"),
    [({}, True), ({"ETag": None}, True), ({"ETag": 'W/"same"'}, False), ({"ETag": None, "Last-Modified": None}, True)],
    ids=["etag", "same-date", "weak", "nothing"],
)
def test_two_versions_of_one_size_are_never_joined(case, headers, ranges):
    case.server.headers, case.server.ranges = headers, ranges
    case.server.most_bytes = 70_000

    def replace(handler):
        case.put(2)
        case.server.most_bytes = None

    if case.source == "ranges":  # past its first, small requests
        two = "Last-Modified" not in headers if ranges else case.store == "s3"
        case.faults += [None] * (1 + two)
    case.faults += [500, None]  # after a failure, obstore passes on even a short piece
    if case.store in ("gs", "az") and "ETag" in headers and not headers["ETag"]:  # obstore rejects that reply
        case.faults.append(None)
    case.faults.append(replace)
    with pytest.raises(OSError, match=f"{case.url} changed while it was being read"):
        case.read()


def test_two_versions_of_the_same_second_are_never_joined(server):
    server.headers = {"ETag": None, "Last-Modified": email.utils.formatdate(usegmt=True)}
    server.files["a"] = b"1" + bytes(400_000) + b"1"
    server.faults["a"] = ["cut", lambda _: server.files.update(a=b"2" + bytes(400_000) + b"2")]
    with pytest.raises(OSError, match="changed while it was being read"):
        b"".join(remote.download(f"{server.url}/a", {"retry_config": QUICK}).pieces)


@pytest.mark.parametrize("store", STORES)
def test_a_range_is_of_the_version_that_was_asked_for(server, store):
    case = Case(server, store, "ranges")
    found = remote.stat(case.url, case.options)
    assert (found.size, found.ranges, server.bytes_sent) == (100_000, True, 1)
    assert remote.read_range(case.url, case.options, 5, 50, found.tag) == filler(1)[5:50]
    assert remote.download(case.url, case.options, found.tag) is None
    with pytest.raises(OSError, match="has 100000 bytes"):
        remote.read_range(case.url, case.options, 5, 100_001, found.tag)
    for content in (filler(2), b"short", b""):
        server.files[case.path] = content
        with pytest.raises(OSError, match="changed"):
            remote.read_range(case.url, case.options, 5, 50, found.tag)
        assert remote.stat(case.url, case.options).size == len(content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    st.binary(min_size=2, max_size=300),
    st.lists(st.sampled_from(["cut", "drop", 500, None]), max_size=6),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_run_of_faults_gives_the_whole_object(server, waits, content, faults, abilities):
    server.files["a"], server.faults["a"] = content, list(faults)
    server.etags, server.ranges, server.chunked = abilities
    assert b"".join(remote.download(f"{server.url}/a", None).pieces) == content


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Disposition": 'inline; filename="é.tar"'},
        {"x-amz-meta-name": "猫", "x-goog-meta-name": "猫"},
        {"Last-Modified": "yesterday"},
        {"Content-Encoding": "gzip"},  # though it is plain
    ],
    ids=str,
)
def test_odd_headers_do_no_harm(shard, headers):
    shard.server.headers = headers
    assert shard.read() == 1


@pytest.mark.parametrize(("chunked", "packed"), [(True, False), (False, True), (True, True)])
def test_chunks_and_content_encoding_are_undone(case, chunked, packed):
    case.server.chunked = chunked
    case.faults.append("cut")
    if packed:
        case.server.headers = {"Content-Encoding": "gzip"}
        case.server.files[case.path] = gzip.compress(case.server.files[case.path], 1)
    assert case.read() == 1


def test_a_body_whose_end_cannot_be_told_from_a_cut_is_refused(shard):
    shard.server.headers = {"Content-Length": None}
    with pytest.raises(ConnectionError, match="neither Content-Length nor chunks"):
        shard.read()


def test_damaged_content_encoding_is_an_error(shard):
    shard.server.headers, shard.server.files[shard.path] = {"Content-Encoding": "gzip"}, gzip.compress(as_tar(1))[:-9]
    with pytest.raises(bl.FormatError, match="sent with gzip, which is damaged"):
        shard.read()


@pytest.mark.parametrize("fault", [400, 401, 405, 410, 451, (200, {}, b"<html>"), (302, {"Location": "00_stats.json"})])
@pytest.mark.parametrize("store", ["web", "s3"])
def test_whatever_answers_for_guessed_stats_the_shard_is_read(server, store, fault):
    case = Case(server, store, "stats")
    server.files["box/00.tar"] = numbered(0, 3)
    case.faults += [fault] * 99
    assert case.read() == 3


@pytest.mark.parametrize(
    ("status", "body", "kind", "code"),
    [
        (400, "<Error><Code>ExpiredToken</Code><Message>SECRET</Message></Error>", ConnectionError, "ExpiredToken"),
        (401, '{"error": {"code": 401, "errors": [{"reason": "authError"}]}}', PermissionError, "authError"),
        (403, "<Error><Code>InvalidObjectState</Code></Error>", PermissionError, "InvalidObjectState"),
        (404, "<Error><Code>NoSuchBucket</Code></Error>", FileNotFoundError, "NoSuchBucket"),
        (410, "SECRET", FileNotFoundError, "Gone"),
    ],
)
def test_an_error_keeps_its_type_and_the_stores_code(shard, status, body, kind, code):
    root = shard.url.rpartition("/")[0]
    for url in [shard.url] + [f"{root}/", f"{root}/**/*.tar"] * (shard.store != "web"):
        shard.server.requests.clear()
        shard.server.faults["box"] = shard.server.faults[shard.path] = [(status, {}, body.encode())]
        with pytest.raises(kind, match=f"{root}.*{status} {code}") as caught:
            bl.Shards(url, storage_options=shard.options)
        assert len(shard.server.requests) == 1
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("store", ["web", "s3", "az", "az-sas"])
def test_no_secret_follows_a_redirect_to_another_origin(server, store):
    case = Case(server, store, "Shards")
    if store == "web":
        case.url = case.url.replace("//", "//me:SECRET@") + "?sig=SECRET"
        case.options["client_options"] = {"default_headers": {"X-Api-Key": "SECRET", "Cookie": "SECRET"}}
    with serving() as other:
        other.files["blob é"] = as_tar(2)
        case.faults.append((307, {"Location": "/box/moved"}))
        server.faults["box/moved"].append((302, {"Location": f"{other.url}/blob%20%C3%A9"}))
        assert case.read() == 2
    assert other.logins == [None]
    assert "SECRET" not in str(other.heard[0])
    assert server.logins[0] == server.logins[1]


@pytest.mark.parametrize("key", ["run#1", "a b+c%20d", "é猫", "a//b", "a/../b", "a&b=c"])
@pytest.mark.parametrize("signed", [True, False])
def test_legal_keys_are_read_and_listed(server, key, signed):
    server.files[f"box/{key}/a.tar"] = numbered(0, 2)
    server.files[f"box/{key}/list.json"] = as_json(shardlist=[{"url": "a.tar", "nsamples": 2}])
    server.files[f"box/{key}//log.txt"], server.page_size = b"", 2
    options = {"endpoint": server.url, **(KEYS if signed else {"skip_signature": True})}
    for name in ("a.tar", "list.json", "", "**/*.tar"):
        shards = bl.Shards(f"s3://box/{key}/{name}", storage_options=options)
        assert [sample["__url__"] for sample in shards] == [f"s3://box/{key}/a.tar"] * 2
    assert {bool(login or "Signature" in path) for login, path in zip(server.logins, server.requests, strict=True)} == {
        signed
    }


@pytest.mark.parametrize("pattern", ["", "**/*.tar"])
@pytest.mark.parametrize("store", ["s3", "gs", "az"])
def test_a_listing_survives_faults_between_its_pages(server, store, pattern):
    server.files |= {f"box/{number}.tar": b"" for number in range(5)}
    server.page_size, server.faults["box"] = 2, [None, 503, "cut", None, "drop"]
    root, options = STORES[store](server.url)
    found = bl.Stream.shards(f"{root}/{pattern}", storage_options=options | {"retry_config": QUICK})
    assert list(found) == [f"{root}/{number}.tar" for number in range(5)]


@pytest.mark.parametrize("extra", [{"allow_http": True}, {"timeout": "5s"}, {"config": {"user_agent": "mine"}}])
def test_client_options_may_stand_among_the_others(shard, extra):
    assert shard.read(**extra) == 1
    assert (shard.server.agents == ["mine"]) == ("config" in extra)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry_config": {"retries": 1}}, "retry_config.*'retries'"),
        ({"retry_config": {"retry_timeout": "soon"}}, "retry_timeout.*timedelta"),
        ({"client_options": {"headers": {}}}, "client_options.*'headers'"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(shard, options, message):
    with pytest.raises(ValueError, match=message):
        shard.read(**options)


@pytest.mark.parametrize(
    ("store", "variables"),
    [
        ("s3", {"AWS_ENDPOINT_URL_S3": "OTHER"}),
        ("s3", {"AWS_ENDPOINT_URL": "OTHER", "AWS_SKIP_SIGNATURE": "true"}),
        ("s3", {"AWS_ACCESS_KEY_ID": "theirs", "AWS_SECRET_ACCESS_KEY": "theirs", "AWS_SESSION_TOKEN": "theirs"}),
        ("az", {"AZURE_STORAGE_ENDPOINT": "OTHER", "AZURE_STORAGE_TOKEN": "theirs"}),
        ("az", {"AZURE_STORAGE_SAS_KEY": "sig=theirs"}),
        ("az-sas", {"AZURE_STORAGE_ACCOUNT_KEY": "dGhlaXJz"}),
    ],
)
def test_the_options_win_over_the_environment(server, monkeypatch, store, variables):
    with serving() as other:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.replace("OTHER", other.url))
        before = dict(os.environ)
        assert Case(server, store, "Shards").read() == 1
    assert (other.requests, dict(os.environ)) == ([], before)
    assert "theirs" not in f"{server.heard[0]}{server.requests}"
    assert {"s3": "=mine/", "az": "SharedKey me", "az-sas": "None"}[store] in str(server.logins[0])


def test_identity_tells_endpoints_and_accounts_apart(server, monkeypatch):
    at, other = {"endpoint": server.url}, {"config": {"aws_endpoint_url": f"{server.url}/other"}}
    found = [remote.identity("s3://box/a", options) for options in (None, at, other, at | KEYS)]
    found += [remote.identity("az://box/a", {"account_name": name}) for name in ("one", "two")]
    found += [remote.identity(server.url, {"client_options": {"default_headers": {"Authorization": "SECRET"}}})]
    assert len(set(found)) == len(found)
    assert "SECRET" not in str(found)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
    assert remote.identity("s3://box/a", {"retry_config": QUICK}) == found[1]


def test_a_web_url_goes_through_the_proxy_unless_it_is_excluded(server, monkeypatch):
    case = Case(server, "web", "Stream")
    with serving() as proxy:
        proxy.files[case.url] = as_tar(2)
        assert case.read(client_options={"proxy_url": proxy.url.replace("//", "//me:word@")}) == 2
        assert proxy.heard[0]["Proxy-Authorization"] == "Basic bWU6d29yZA=="
        monkeypatch.setenv("http_proxy", proxy.url)
        assert case.read() == 2
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert case.read() == 1


def self_signed(path):
    """Write a key and a certificate for 127.0.0.1, and give the certificate."""
    import ipaddress

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name, now = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=t"), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()) + certificate
    )
    return certificate


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_https_checks_the_certificate_and_is_not_redirected_to_http(server, tmp_path):
    trusted = {"root_certificate": self_signed(tmp_path / "key.pem")}
    context, secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Server()
    context.load_cert_chain(tmp_path / "key.pem")
    secure.socket, secure.url = context.wrap_socket(secure.socket, True), secure.url.replace("http", "https")
    with serving(secure):
        case = Case(secure, "web", "Stream")
        with pytest.raises(ConnectionError, match="certificate verify failed") as caught:
            case.read()
        assert "gave up" not in str(caught.value)
        assert case.read(client_options=trusted) == case.read(client_options={"allow_invalid_certificates": True}) == 1
        case.faults.append((302, {"Location": f"{server.url}/a.tar"}))
        with pytest.raises(ConnectionError, match="allow_http"):
            case.read(client_options=trusted)
    assert not server.requests


@pytest.fixture
def profile(server, tmp_path, monkeypatch):
    """An AWS profile whose keys are temporary, as those of SSO and roles are."""
    keys = {"AccessKeyId": "profile", "SecretAccessKey": "b", "SessionToken": "c", "Expiration": "2099-01-01T00:00:00Z"}
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
    (tmp_path / "config").write_text(f"[default]\nregion = eu-west-3\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def test_a_profile_with_temporary_keys_works_in_forked_workers(server, profile):
    server.files |= {f"box/{number}.tar": numbered(number, 1) for number in range(2)}
    result = run_script(f"""
        import batchline as bl
        from obstore.auth.boto3 import Boto3CredentialProvider
        options = dict(endpoint={server.url!r}, credential_provider=Boto3CredentialProvider())
        stream = bl.Stream.shards("s3://box/*.tar", storage_options=options).split_by_worker().read_tars()
        print([int(batch["cls"][0]) for batch in bl.DataLoader(stream, 1, num_workers=2)])
    """)
    assert result.stdout == "[0, 1]\n"
    assert all("=profile/" in login and "/eu-west-3/" in login for login in server.logins)


def test_a_profile_with_temporary_keys_can_be_pickled(server, profile):
    from obstore.auth.boto3 import Boto3CredentialProvider

    server.files["box/a.tar"] = numbered(0, 2)
    options = portable({"endpoint": server.url, "credential_provider": Boto3CredentialProvider()})
    assert len(bl.Shards("s3://box/a.tar", storage_options=pickle.loads(pickle.dumps(options)))) == 2
    assert "=profile/" in server.logins[0]
