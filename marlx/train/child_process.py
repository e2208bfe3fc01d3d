"""What a process does so that it ends with the run that started it, and no sooner."""

import fcntl
import multiprocessing
import os
import signal
import sys
import threading

EXIT_SECONDS = 10  # that a child gets to close its environments before it is killed


def live_as_long_as_parent() -> None:
    # A terminal sends Ctrl-C to the children too. It is the parent that closes them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run while a simulator holds the GIL. So the kernel is also asked to
        # send SIGKILL when the parent's end of this pipe closes.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def cause_of_death(exit_code: int) -> str:
    cause = f"exit code {exit_code}" if exit_code >= 0 else f"signal {-exit_code}"
    return cause + ", which the system sends when memory runs out" * (exit_code == -signal.SIGKILL)
