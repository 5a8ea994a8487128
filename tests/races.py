"""Makes threads change places inside C code that allocates, as they do by chance when a finalizer runs there."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor


def racing(work, threads=4):
    """What `work()` gives in each thread. Each calls it from a stack of another depth, and pauses at collections."""

    def call(depth):
        return call(depth - 1) if depth else work()

    def pause(phase, details):
        time.sleep(0.001)

    thresholds = gc.get_threshold()
    gc.callbacks.append(pause)
    gc.set_threshold(100, 1 << 30)
    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(call, range(threads)))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(pause)
