"""Trains on Parquet files in an S3 bucket, is killed in mid-epoch, and resumes on another number of ranks.

    pip install "batchline[torch,table,remote]" "moto[server]" scikit-learn
    python examples/s3_parquet.py

It starts an S3 server on this machine, uploads scikit-learn's digits, and runs itself twice under torchrun.
For a real bucket, keep `train`, and change its URL and `storage_options`.
"""

import io
import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import batchline as bl

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
ROWS, GLOBAL_BATCH, EPOCHS, SAVE_EVERY = 1440, 48, 4, 10


def train(endpoint, folder, kill_at):
    dist.init_process_group("gloo")
    table = bl.Table(
        "s3://digits/train/*.parquet",
        ["id", "pixels", "label"],
        cache_dir=folder / f"cache-{dist.get_world_size()}",  # the second job starts on "other machines"
        storage_options={"endpoint": endpoint, "access_key_id": "demo", "secret_access_key": "demo"},
    )
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = bl.DataLoader(table, batch_size, shuffle=True, seed=0, distributed=True, num_workers=1, output="torch")
    torch.manual_seed(0)
    model, step, seen = torch.nn.Linear(64, 10), 0, torch.zeros(ROWS)
    if (path := folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["data"])
        step, seen = checkpoint["step"], checkpoint["seen"]
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks start after step {step}", flush=True)
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1.0)

    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(batch["pixels"]), batch["label"]).backward()
            optimizer.step()
            dist.all_reduce(counts := torch.bincount(batch["id"], minlength=ROWS))  # only to show that none is lost
            step, seen = step + 1, seen + counts
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                checkpoint = {"model": model.state_dict(), "data": loader.state_dict(), "step": step, "seen": seen}
                torch.save(checkpoint, partial := path.with_suffix(".partial"))
                partial.replace(path)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def upload(endpoint, pixels, labels):
    import boto3
    import pyarrow as pa
    import pyarrow.parquet as pq

    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="demo", aws_secret_access_key="demo")
    s3.create_bucket(Bucket="digits")
    rows = pa.table({"id": range(ROWS), "pixels": list(pixels), "label": labels})
    for part in range(4):
        pq.write_table(rows.slice(part * ROWS // 4, ROWS // 4), file := io.BytesIO(), row_group_size=120)
        s3.put_object(Bucket="digits", Key=f"train/part-{part}.parquet", Body=file.getvalue())


def main():
    from moto.server import ThreadedMotoServer
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype("float32")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        upload(endpoint := f"http://127.0.0.1:{server.get_host_and_port()[1]}", pixels[:ROWS], labels[:ROWS])
        with tempfile.TemporaryDirectory() as folder:
            for ranks, kill_at in [(2, 47), (3, 0)]:
                command = [*TORCHRUN, f"--nproc-per-node={ranks}", __file__, endpoint, folder, str(kill_at)]
                job = subprocess.run(command, stderr=subprocess.PIPE, text=True)
                if job.returncode and "SIGKILL" not in job.stderr:
                    sys.exit(job.stderr)
                print("the job was killed" if job.returncode else "the job has finished", flush=True)
            checkpoint = torch.load(Path(folder, "checkpoint.pt"))
    finally:
        server.stop()
    scores = torch.nn.functional.linear(torch.from_numpy(pixels[ROWS:]), **checkpoint["model"])
    print(
        f"in {EPOCHS} epochs, each row was seen {checkpoint['seen'].min():.0f} to {checkpoint['seen'].max():.0f} times"
    )
    print(f"{(scores.argmax(1).numpy() == labels[ROWS:]).mean():.0%} of the other digits are right")


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
