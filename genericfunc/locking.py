"""The one lock that guards changes to the registries. It is never held across an import or a `when`."""

import os
import threading

from genericfunc import forking

LOCK = threading.RLock()

# First, so that it looks last: other threads go on while a fork waits for a lock.
forking.watch()

if hasattr(os, "register_at_fork"):
    # Held across a fork, so that the child sees no change half made and no lock whose owner is gone.
    os.register_at_fork(
        before=LOCK.acquire,
        after_in_parent=LOCK.release,
        after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )
