"""Runs flower-superlink or flower-supernode, and ends it when the process that started it is gone."""

import os
import signal
import sys
import threading
import time

GRACE_S = 5


def _follow_parent() -> None:
    # The parent holds the other end of standard input, so this returns however it dies.
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    if sys.argv.pop(1) == "superlink":
        from flwr.superlink.cli import flower_superlink

        flower_superlink()
    else:
        from flwr.supernode.cli import flower_supernode

        flower_supernode()
