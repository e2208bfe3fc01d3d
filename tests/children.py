"""For tests that need a process of their own, or that would crash or hang if they failed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

# The `marlx` command. A shell's background job ignores SIGINT, and its children would inherit that.
INTERRUPTIBLE_MARLX = (
    sys.executable,
    "-c",
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "from marlx.train.cli import main; main()",
)


def run_in_child(script, **environment):
    """Runs source text, or a function of a test module, in a new interpreter."""
    if callable(script):
        script = f"from {script.__module__} import {script.__name__} as main; main()"
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        start_new_session=True,
    ) as child:
        try:
            assert child.wait(300) == 0
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with its own children
