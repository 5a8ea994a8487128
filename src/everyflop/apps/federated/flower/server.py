"""`federate server`: the coordinator, a SuperLink, and the gateway in front of it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from everyflop.apps.federated.config import Config
from everyflop.apps.federated.coordinator import Coordinator
from everyflop.apps.federated.data import describe, read_dataset, read_train_and_test
from everyflop.apps.federated.flower import gateway
from everyflop.apps.federated.flower.daemon import POLL_S, start_daemon
from everyflop.apps.federated.flower.link import FlowerTransport, read_node_keys, start_run
from everyflop.apps.federated.rounds import (
    Checkpoint,
    build_task,
    default_folder,
    run_rounds,
    save_results,
    sole_use_of,
)
from everyflop.apps.federated.wire import Message
from everyflop.core.errors import EveryflopError, InputError

FAREWELL_TIMEOUT_S = 60


@dataclass(frozen=True)
class ServerAccess:
    host: str
    port: int
    certificate: Path | None = None
    key: Path | None = None
    node_keys: Path | None = None

    def __post_init__(self) -> None:
        given = [self.certificate, self.key, self.node_keys]
        if not all(given) and (any(given) or not gateway.is_loopback(self.host)):
            raise InputError("--tls-cert, --tls-key and --node-keys go together, and are required beyond loopback.")


def serve(
    config: Config,
    access: ServerAccess,
    out: Path | None,
    *,
    timeout_s: float,
    wait_s: float,
    say: Callable[[str], None],
) -> dict[str, Any]:
    if config.hostile or config.dropout or config.algorithm == "central":
        raise InputError("hostile, dropout and central are for experiments in one process. Use `federate run`.")
    tls = gateway.server_tls(access.certificate, access.key) if access.certificate and access.key else None
    node_keys = read_node_keys(access.node_keys) if access.node_keys else {}
    if 0 < len(node_keys) < config.clients:
        raise InputError(f"{access.node_keys} admits {len(node_keys)} clients, and the run waits for {config.clients}.")
    test = read_dataset(config.test_data, config, for_test=True) if config.test_data else read_train_and_test(config)[1]
    schema = describe(test)
    task = build_task(config, schema)
    examples = task.encode(test)
    folder = out or default_folder(config, test.fingerprint(), "server")

    with ExitStack() as stack:
        stack.enter_context(sole_use_of(folder))
        listener = stack.enter_context(gateway.listen(access.host, access.port))
        arguments, link_certificate = ["--disable-runtime-dependency-installation", "--insecure"], None
        if tls:
            certificate, key = gateway.write_loopback_certificate(Path(stack.enter_context(TemporaryDirectory())))
            arguments[-1:] = [
                f"--ssl-certfile={certificate}",
                f"--ssl-ca-certfile={certificate}",
                f"--ssl-keyfile={key}",
            ]
            arguments.append("--enable-supernode-auth")
            link_certificate = certificate.read_bytes()
        link = stack.enter_context(start_daemon("SuperLink", arguments, folder, link_certificate))
        grid, admitted = stack.enter_context(start_run(link, node_keys))
        plan = {"terms": config.terms(), "rounds": config.rounds, "schema": schema}
        transport = FlowerTransport(link, grid, admitted, plan, timeout_s, say)
        coordinator = Coordinator(task, transport)
        checkpoint = Checkpoint(folder, config, test.fingerprint(), [coordinator])
        checkpoint.resume()
        checkpoint.save()
        stack.enter_context(gateway.open_gateway(listener, tls, link.address, link_certificate))

        history = coordinator.record.history
        if len(history) < config.rounds and not coordinator.budget_is_spent():
            still_in = len(coordinator.record.members.keys() - history[-1].dropped) if history else config.clients
            expected = max(still_in, config.fewest_updates)
            say(f"Waiting for {expected} clients on {access.host}:{listener.getsockname()[1]}.")
            _wait_for_clients(transport, expected, wait_s)
        report = run_rounds(coordinator, examples, checkpoint, progress=True)
        # Each client draws its own noise from its own key, whatever the seed.
        report["seeded_noise"] = config.seed is not None and config.privacy_for("client") is not None
        save_results(coordinator, report, folder)
        transport.timeout_s = min(timeout_s, FAREWELL_TIMEOUT_S)
        transport.exchange(dict.fromkeys(transport.names(), Message("finish", {}, {"weights": coordinator.weights})))
    return report


def _wait_for_clients(transport: FlowerTransport, expected: int, wait_s: float) -> None:
    deadline = time.monotonic() + wait_s
    while (joined := len(transport.names())) < expected:
        if time.monotonic() > deadline:
            raise EveryflopError(
                f"{joined} of {expected} clients joined in {wait_s:g} s. Start the rest, or raise --wait."
            )
        time.sleep(POLL_S)
