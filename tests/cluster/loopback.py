"""Starts launchers and clusters so that they listen and connect on 127.0.0.1 only.

As a script, `python loopback.py -m MODULE ...` or `python loopback.py FILE ...` runs a program under `bind_stores`.
"""

import functools
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
ADDRESS = "127.0.0.1"
PYTEST = ["-m", "pytest", "-q", "-x", "--tb=short", "-p", "no:cacheprovider"]


def environment(**more):
    paths = [str(HERE), str(HERE.parent), str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "RES_OPTIONS": "attempts:0",  # PyTorch asks DNS for the name of 127.0.0.1, to put in its logs
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without this, Ray finds its own address by aiming a socket at a public DNS server, and listens on all.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **more,
    }


def start(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(command, cwd=cwd, env=environment(**variables), **options)


def finish(process, timeout=500):
    """The output of a process that must succeed."""
    with process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # which launchers pass on to their ranks
            raise
    assert process.returncode == 0, output[-8000:]
    return output


def run(*arguments, cwd, **variables):
    return finish(start(*arguments, cwd=cwd, **variables))


def torchrun(ranks, *arguments, cwd, restarts=0, **variables):
    launcher = [__file__, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESS}:0", f"--local-addr={ADDRESS}"]
    return run(*launcher, *meeting, *arguments, cwd=cwd, **variables)


def free_port():
    with socket.create_server((ADDRESS, 0)) as server:
        return server.getsockname()[1]


def bind_stores():
    """PyTorch's TCPStore listens on every interface, whatever its address, unless it is handed a socket."""
    from torch.distributed import TCPStore

    construct = TCPStore.__init__
    served = set()

    def on_loopback(self, *arguments, **options):
        options.update(zip(("host_name", "port", "world_size", "is_master", "timeout"), arguments, strict=False))
        if options.get("is_master") and options["port"] not in served:
            server = socket.create_server((ADDRESS, options["port"]))
            options.update(port=server.getsockname()[1], master_listen_fd=server.detach())
            served.add(options["port"])
        construct(self, **options)

    TCPStore.__init__ = on_loopback


def bind_jax_collectives():
    """They would listen on the address of the machine's name."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=ADDRESS)


def hush_ray():
    """Leave out the dashboard's process, which Ray starts even with `include_dashboard=False` and usage reports off.

    It asks the cloud providers' metadata addresses where it runs, and reports that reports are off.
    """
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    from ray._private.node import Node

    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *arguments, **options: None


if __name__ == "__main__":
    bind_stores()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
