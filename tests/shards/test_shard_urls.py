"""Patterns, shard lists, and what of a URL may be shown."""

import json
from pathlib import Path

import pytest
from braceexpand import braceexpand
from shard_server import serving
from support import run_script
from tar_making import numbered, saved

import batchline as bl
from batchline._formats.find_files import find_files
from batchline._io.locations import redact
from batchline._io.reading import open_stream
from batchline._io.urls import expand, expand_files, resolve


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()


@pytest.mark.parametrize(
    "pattern", ["{08..11}", "{9..11}", "{3..1}", "{0..9..4}", "{a..c}", "{a,b{1..2},}x{0,1}", "{}", "{x}", "{-1..1}"]
)
def test_braces_expand_as_in_webdataset(pattern):
    assert expand(f"s-{pattern}.tar") == list(braceexpand(f"s-{pattern}.tar"))


def test_a_backslash_or_a_dollar_does_not_hide_braces():
    assert expand(r"a\{1,2}${b,}.tar") == [r"a\1$b.tar", r"a\1$.tar", r"a\2$b.tar", r"a\2$.tar"]


def test_a_pattern_past_the_limits_is_refused_in_little_memory_and_time():
    run_script("""
        import resource, pytest
        from batchline._io.urls import expand
        with open("/proc/self/statm") as status:
            resource.setrlimit(resource.RLIMIT_AS, (int(status.read().split()[0]) * 4096 + 2**27,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        most = "{0..9999999}"
        for pattern in [
            "{0..99999999999}", "{0..9999}{0..9999}", "{a," * 50 + "}" * 50, "{" * 9999 + "}" * 9999, "{a,b}" * 999,
            "{" + ",".join([most] * 6) + "}", most * 2, "{{" + most + "}}{a,b}", "}" * 5000 + "{a," * 5000 + "}" * 5000,
        ]:
            with pytest.raises(ValueError, match="over 10,000,000 names"):
                expand(pattern)
    """)


def test_some_of_the_globs_that_braces_make_may_match_nothing(caplog):
    for name in ["train-1.tar", "train-0.tgz"]:
        Path("d", name).touch()
    assert expand("d/*.{tar,txz,tgz}") == ["d/train-1.tar", "d/train-0.tgz"]
    assert not caplog.text
    assert expand("d/{train,vla}-*.tar") == ["d/train-1.tar"]
    assert "nothing matches d/vla-*.tar" in caplog.text
    with pytest.raises(FileNotFoundError, match="no file matches"):
        expand("d/*.{txz,tbz}")


def test_files_of_other_kinds_sort_by_number_and_shards_by_letter():
    names = ["p-1.csv", "p-10.csv", "p-2.csv", "_SUCCESS", "_tmp/p-3.csv", ".p-1.csv", "notes.txt", "y=1/p-4.csv"]
    for name in names[:3]:
        Path("d", name).touch()
    with serving() as server:
        server.files = {f"box/d/{name}": b"" for name in [*names, "p-10.tar", "p-2.tar"]}
        options = {"endpoint": server.url, "skip_signature": True}

        def files(source):
            found = expand_files(source, options, (".csv",), lambda path: find_files(path, (".csv",)))
            return [url.rpartition("/d/")[2] for url in found]

        for source in [
            "s3://box/d/",
            "s3://box/d/*",
            "s3://box/d/*.{tsv,csv}",
            "d",
            "d/*.{tsv,csv}",
            "d/p-{1,2,10}.csv",
        ]:
            assert files(source) == ["p-1.csv", "p-2.csv", "p-10.csv"]
        assert files("s3://box/d/**") == ["p-1.csv", "p-2.csv", "p-10.csv", "y=1/p-4.csv"]
        assert expand("s3://box/d/", options) == ["s3://box/d/p-10.tar", "s3://box/d/p-2.tar"]


def test_every_way_to_name_shards():
    for name in ["b.tar", "a.tar", "c[1].tgz", "._a.tar", "a.parquet", "a_stats.json"]:
        Path("d", name).touch()
    everything = ["d/a.tar", "d/b.tar", "d/c[1].tgz"]
    for urls in ["d", Path("d"), "d/*", "**/*.t??", "d/{a,b}.tar::d/c[1].tgz", map(Path, everything), set(everything)]:
        assert expand(urls) == everything
    assert expand("http://[::1]/a.tar?x=*::pipe:cat {1..2}") == ["http://[::1]/a.tar?x=*", "pipe:cat 1", "pipe:cat 2"]


@pytest.mark.parametrize(
    ("urls", "kind", "message"),
    [
        ("d/*.tar", FileNotFoundError, r"no file matches d/\*.tar"),
        ("d", FileNotFoundError, "no tar file"),
        ("d/{0..3}.tar", FileNotFoundError, "d/0.tar"),
        ([], bl.EmptyError, "no shard"),
        ("ftp://host/a.tar", ValueError, "use a path"),
        ("pipe:cat a.tar", ValueError, "Stream.shards"),
        (3, TypeError, "urls must be"),
    ],
)
def test_urls_that_name_nothing_readable_are_errors(urls, kind, message):
    with pytest.raises(kind, match=message):
        bl.Shards(urls)


def write_list(path, **spec):
    Path(path).write_text(json.dumps({"wids_version": 1, **spec}), encoding="utf-8-sig")


def test_a_shard_list_resolves_its_parts_and_bases():
    write_list("d/other.json", shardlist=[{"url": "../o.tar", "nsamples": 4}])
    parts = [{"base": "s3://b/p", "shardlist": [{"url": "q.tar", "nsamples": 3}]}, {"source_url": "other.json"}]
    write_list("d/l.json", base="sub", shardlist=[{"url": "a.tar", "nsamples": 2}], datasets=parts)
    listed = resolve(["first.tar", "d/l.json"])
    assert (listed.urls, listed.counts) == (["first.tar", "d/sub/a.tar", "s3://b/p/q.tar", "o.tar"], {1: 2, 2: 3, 3: 4})


@pytest.mark.parametrize(
    "spec",
    [
        {"shardlist": []},
        {"shardlist": [{"url": "a.tar"}]},
        {"shardlist": [{"url": "a.tar", "nsamples": -1}]},
        {"shardlist": [{"url": "pipe:touch ran", "nsamples": 1}]},
        {"base": "pipe:touch ran;", "shardlist": [{"url": "a.tar", "nsamples": 1}]},
        {"datasets": [{"source_url": "l.json"}]},
        {"wids_version": 2, "shardlist": [{"url": "a.tar", "nsamples": 1}]},
        {},
    ],
)
def test_a_bad_shard_list_is_named(spec):
    write_list("l.json", **spec)
    with pytest.raises(bl.FormatError, match=r"l\.json"):
        expand("l.json")


def test_only_the_caller_can_name_a_command():
    saved(Path("pipe:touch ran.tar"), numbered(0, 1))
    write_list("l.json", shardlist=[{"url": "./pipe:touch ran.tar", "nsamples": 1}])
    assert expand(["*.tar", "l.json", Path("pipe:touch ran.tar")]) == ["./pipe:touch ran.tar"] * 3
    with pytest.raises(ValueError, match="command"):
        open_stream("pipe:touch ran")


def test_closing_a_pipe_early_ends_its_command():
    with open_stream("pipe:echo 1; sleep 600 | cat", allow_pipe=True) as reader:
        assert reader.read(2) == b"1\n"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:SECRET@host/a b.tar?sig=SECRET x", "https://host/a b.tar"),
        ("abfs://box@account.dfs.core.windows.net/a.tar", "abfs://box@account.dfs.core.windows.net/a.tar"),
        ("pipe:curl 'https://host/a.tar?sig=SECRET' -s", "pipe:curl 'https://host/a.tar' -s"),
        ("pipe:curl -H 'Authorization: Bearer SECRET' -u me:SECRET", "pipe:curl -H 'Authorization: Bearer ***' -u ***"),
        ("pipe:AWS_SECRET_ACCESS_KEY=SECRET get --token SECRET", "pipe:AWS_SECRET_ACCESS_KEY=*** get --token ***"),
        ("what?.tar", "what?.tar"),
        ("https://me:a/b?c@host/a.tar?sig=x", "https://host/a.tar"),
        ("https://host:8080/v@2/a.tar", "https://host:8080/v@2/a.tar"),
        ("http://[::1]:80/v@2/a.tar", "http://[::1]:80/v@2/a.tar"),
        ("pipe:curl -ume:word host", "pipe:curl -u*** host"),
        ("pipe:curl -b id=word -H 'Cookie: a=1; b=2' host", "pipe:curl -b *** -H 'Cookie: ***' host"),
        ("pipe:PASS=word sshpass -p word ssh host cat a.tar", "pipe:PASS=*** sshpass -p *** ssh host cat a.tar"),
    ],
)
def test_secrets_are_left_out_of_names(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://id:WO/RD@bucket/a.tar", {"skip_signature": True}, "belong in storage_options"),
        ("http://me:WO/RD@127.0.0.1/a.tar", None, "must be quoted"),
        (Path("http://127.0.0.1/a.tar?sig=WORD"), None, "as text"),
        ("http://127.0.0.1/a.tar", {"headers": {"Authorization": "WORD"}}, "default_headers"),
        ("http://127.0.0.1/a.tar", "WORD", "must be a dict"),
    ],
)
def test_credentials_that_would_not_be_sent_are_refused_and_not_shown(url, options, message):
    with pytest.raises((TypeError, ValueError), match=message) as info:
        bl.Stream.shards(url, storage_options=options)
    assert "WO" not in str(info.value)


@pytest.mark.parametrize(
    "use",
    [
        *(bl.Arrays, bl.BatchFiles, bl.DataLoader, bl.ImageFolder, bl.ShardWriter),
        lambda url: bl.Tokens(url, 4),
        lambda url: bl.write_batch_file(url, [[1]], [1]),
        lambda url: list(bl.Stream([[url]]).read_tars()),
        lambda url: list(bl.Stream([url]).unbatched()),
    ],
)
def test_a_url_in_the_wrong_place_is_named_without_its_secrets(use):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=r"http://127.0.0.1/a.npy") as caught:
        use("http://me:SECRET@127.0.0.1/a.npy?sig=SECRET.npy")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "use", [bl.BatchFiles, bl.ImageFolder, lambda url: bl.Tokens(url, 4), lambda url: bl.Shards("a.tar", cache_dir=url)]
)
def test_a_url_where_only_a_path_works_names_the_cure(use):
    with pytest.raises(FileNotFoundError, match=r"download.*or mount"):
        use("s3://box/data")
    with pytest.raises(FileNotFoundError, match=r"download.*or mount.*s3://box/data"):
        use(Path("s3://box/data"))


def test_a_writer_does_not_take_a_url_in_a_path_for_a_folder():
    with pytest.raises(ValueError, match=r"must be a local path.*s3://box/a-%d.tar"):
        bl.ShardWriter(Path("s3://box/a-%d.tar"))
