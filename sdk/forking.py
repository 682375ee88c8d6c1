"""Keeping fork() away from work that a child could not pick up half done."""

import os
import threading

# Hold this while importing lazily or setting up native state. A fork waits for it, so that the
# child never inherits an import lock or a native mutex from a thread that it does not have.
no_fork = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
