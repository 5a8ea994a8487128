"""A real fleet for tests, with a view of what its router believes."""

import re
import urllib.request
from contextlib import contextmanager
from itertools import count

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.server.running import PATIENCE_S, Server, gone, running_server, wait_for

JSON = {"Content-Type": "application/json"}
NUMBERS = count()


class RouterIndex:
    """`front` is the router's port."""

    def __init__(self, front, metrics_url):
        self.front = front
        self.metrics_url = metrics_url

    def index_hits(self):
        """How often the router has found a prompt's start in its index."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.metrics_url, timeout=PATIENCE_S) as response:
            families = text_string_to_metric_families(response.read().decode())
        lookups = [one for family in families for one in family.samples if "placement_lookup" in one.name]
        return sum(one.value for one in lookups if "hit" in one.labels.values())

    def knows(self, body):
        before = self.index_hits()
        # The router looks the prompt up, and the replica then refuses the request, so that no cache changes.
        assert self.front.call("/v1/completions", body, {"X-Request-Id": "x" * 600})[0] == 400
        return self.index_hits() > before


class Fleet(RouterIndex):
    def __init__(self, front):
        super().__init__(front, re.search(r"metrics are at (\S+?)\)", front.log)[1])
        self.processes = sorted(front.children("replica_process"), key=lambda one: (one.create_time(), one.pid))
        self.replicas = [self._direct(process) for process in self.processes]

    def _direct(self, process):
        (address,) = listening(process)
        replica = Server(process, None, self.front.model)
        replica.url, replica.headers = f"http://{address.ip}:{address.port}", self.front.headers
        return replica

    def router(self):
        """Its own port, behind the gateway."""
        (process,) = self.front.children("router_process")
        (address,) = [one for one in listening(process) if one.ip == "127.0.0.1"]
        router = Server(process, None, self.front.model)
        router.url = f"http://{address.ip}:{address.port}"
        return router

    def workers(self):
        return set(self.front.ok("/list_workers")["urls"])

    def everything(self):
        supervisor = psutil.Process(self.front.process.pid)
        return [supervisor, *supervisor.children(recursive=True)]

    def warm(self, index, body=None):
        """Cache a prompt on one replica, behind the router's back, and wait until the router has heard of it."""
        body = body or {"prompt": new_prompt(), "max_tokens": 1}
        self.replicas[index].ok("/v1/completions", body)
        wait_for(lambda: self.knows(body), "the router to hear of a prompt")
        return body

    def wait_for_events_of(self, index):
        """A replica's events arrive in order."""
        self.warm(index)


def listening(process):
    return [one.laddr for one in process.net_connections("inet") if one.status in ("LISTEN", "NONE") and not one.raddr]


def new_prompt():
    number = next(NUMBERS)
    return [10 + number % 200, 10 + number // 200, *range(10, 75)]


def cached_tokens(server, path, body):
    usage = server.ok(path, body)["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@contextmanager
def running_fleet(folder, *flags, key=None, scripted=True, **options):
    flags = ("-dp", 2, "--device", "cpu", "--stall-timeout", 60, *(("--api-key", key) if key else ()), *flags)
    with running_server(folder, *flags, scripted=scripted, **options) as front:
        front.headers = JSON | ({"Authorization": f"Bearer {key}"} if key else {})
        fleet = Fleet(front)
        yield fleet
        last = [] if front.process.poll() is not None else fleet.everything()[1:]
    assert all(map(gone, last))
