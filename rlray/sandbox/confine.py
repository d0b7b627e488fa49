"""What runs first inside the sandbox. It is passed to Python as text, in front of the program, and imports no rlray.

Its last argument is JSON with the resource limits, which the program cannot raise again.
"""

import contextlib
import json
import os
import resource
import sys

MAX_OPEN_FILES = 256


def confine(memory: int, processes: int | None, user: int | None) -> None:
    """Switches this process to `user`, if one is given, and lowers its resource limits."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If the machine runs out of memory, this is killed before the trainer.
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)

    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: memory,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
    }
    if processes is not None:
        limits[resource.RLIMIT_NPROC] = processes
    for kind, limit in limits.items():
        _, hard_limit = resource.getrlimit(kind)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    confine(**json.loads(sys.argv.pop()))
