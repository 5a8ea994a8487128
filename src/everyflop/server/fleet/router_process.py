"""The router's process. Its command line cannot ask for keys to be checked, and would show ours to every user."""

import sys
from contextlib import suppress

from vllm_router.router import Router, policy_from_str

from everyflop.support.channel import Failure, Parent


def _run(parent: Parent) -> None:
    parent.share_fate()
    (options,) = parent.receive(wait=True)
    if "prefill_urls" in options:
        # Each goes with a port that only another connector uses.
        options["prefill_urls"] = [(url, None) for url in options["prefill_urls"]]
    try:
        Router(**options | {"policy": policy_from_str(options["policy"])}).start()
    except (RuntimeError, ValueError) as error:
        parent.send(Failure(f"vllm-router failed: {error}"))
        sys.exit(1)


if __name__ == "__main__":
    with suppress(ConnectionError):
        _run(Parent(dict))
