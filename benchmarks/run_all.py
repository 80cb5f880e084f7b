"""Runs every benchmark, or those named, and prints the tables of docs/benchmarks.md."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

SCRIPTS = {
    "arrays": "Arrays",
    "workers": "Process workers",
    "free_threads": "Free-threaded Python",
    "waiting": "Adaptive workers and stats()",
    "device": "Copies to a GPU",
    "samplers": "Samplers",
    "padding": "Padding",
    "sources": "Sources",
    "text": "Text",
    "stored_arrays": "Stored arrays",
    "tables": "Tables",
    "shards": "Shards",
    "streams": "Streams",
    "remote": "Remote shards",
    "remote_tables": "Remote tables",
    "hub_requests": "Requests to the Hub",
    "images": "Images",
    "recipes": "Image recipes",
    "images_split": "Where an image's time goes",
    "images_parity": "The crops beside torchvision's",
    "vision_parity": "Images beside torchvision's",
    "media": "Sound and video",
    "dropin": "The drop-in for PyTorch",
    "umap_fit": "UMAP",
    "umap_scale": "UMAP at ten times the rows",
}
PEERS = ("numpy", "torch", "torchvision", "pillow", "webdataset", "mlx-data", "nvidia-dali-cuda120", "umap-learn")


def machine():
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    model = next((line.partition(": ")[2] for line in cpuinfo if line.startswith("model name")), platform.machine())
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    installed = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PEERS if name in installed)
    return f"{cores} cores of {model}, {platform.system()}, Python {platform.python_version()}, {versions}."


def main(names):
    if unknown := [name for name in names if name not in SCRIPTS]:
        sys.exit(f"there is no benchmark {unknown[0]!r}; there are {', '.join(SCRIPTS)}")
    print(machine())
    failed = []
    for name in names or SCRIPTS:
        print(f"\n### {SCRIPTS[name]}\n\n| work | batchline | peer | ratio |\n{'| --- ' * 4}|", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"these did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
