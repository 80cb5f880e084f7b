"""A real S3 server, which checks signatures. It runs only where SeaweedFS's `weed` is installed."""

import contextlib
import io
import json
import shutil
import socket
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import check_promises
from tar_making import numbered

import batchline as bl
from batchline._io import bucket_client
from batchline._io.exchange import ObjectRequest

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """A client, and the options that read the bucket "box"."""
    import boto3

    folder = tmp_path_factory.mktemp("seaweed")
    identity = {"name": "me", "credentials": [{"accessKey": "me", "secretKey": "word"}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as held:
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"]
    command += ["-s3.config=keys.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and "Start Seaweed S3 API Server" not in (folder / "log").read_text():
                time.sleep(0.2)
            assert server.poll() is None, (folder / "log").read_text()
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            keys = {"aws_access_key_id": "me", "aws_secret_access_key": "word"}
            with contextlib.closing(boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)) as client:
                client.create_bucket(Bucket="box")
                yield client, {"endpoint": endpoint, **keys}
        finally:
            server.kill()


def test_parquet_keeps_the_promises(bucket):
    client, options = bucket
    for part in range(3):
        pq.write_table(pa.table({"id": range(20 * part, 20 * part + 20)}), file := io.BytesIO(), 5)
        client.put_object(Bucket="box", Key=f"year=2024/{part}.parquet", Body=file.getvalue())
    table = bl.Table("s3://box/**/*.parquet", storage_options=options)
    epoch = check_promises(table, batch_size=12, shuffle=True)[0]
    assert sorted(number for batch in epoch for number in batch["id"]) == list(range(60))


@pytest.mark.parametrize("key", ["plain", "run#1", "a b+c%20d", "é猫", "a&b=c"])
def test_keys_are_signed_rightly_in_headers_and_in_urls(bucket, key):
    client, options = bucket
    client.put_object(Bucket="box", Key=f"{key}/a.tar", Body=numbered(0, 2))
    assert list(bl.Shards(f"s3://box/{key}/", "cls", storage_options=options)) == [(0,), (1,)]
    reply = bucket_client.get(f"s3://box/{key}/a.tar", options, ObjectRequest(512, 513), throttled=True)
    assert [type(piece) for piece in reply.body] == [bytes]  # and not a view, as from the fallback to obstore
    assert list(bucket_client._s3_keys(f"s3://box/{key}/", options, True)) == [f"{key}/a.tar"]


def test_errors_keep_the_servers_code(bucket):
    _, options = bucket
    with pytest.raises(PermissionError, match="403 SignatureDoesNotMatch"):
        bl.Shards("s3://box/a.tar", storage_options=options | {"aws_secret_access_key": "wrong"})
    with pytest.raises(FileNotFoundError, match="404 NoSuchKey"):
        bl.Shards("s3://box/gone.tar", storage_options=options)
