"""A lock that a fork waits for. Hold it for a step that a child must not inherit half done, such as an import."""

import os
import threading

no_fork = threading.RLock()
os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
