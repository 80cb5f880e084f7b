"""A fork waits for the threads that are decoding, and so must not hold a lock that they may still need."""

import subprocess
import sys

SCRIPT = """
from batchline._io.fork_gate import delaying_fork

import gzip, logging, os, threading
from batchline._formats.compression import plain_bytes

def decode():
    with delaying_fork():
        inside.set()
        forking.wait()
        threading.Event().wait(0.2)  # for the fork to begin waiting
        logging.getLogger("a library")
        print(plain_bytes(gzip.compress(b"whole"), "a file").decode(), flush=True)

inside, forking = threading.Event(), threading.Event()
threading.Thread(target=decode).start()
inside.wait()
forking.set()
if not os.fork():
    os._exit(0)
os.wait()
"""


def test_a_thread_can_log_and_decompress_while_a_fork_waits_for_it():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=120).stdout == b"whole\n"
