"""One site's part in a run across machines: which of the server's settings it takes, and what it keeps on disk."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from everyflop.apps.federated.client import Client
from everyflop.apps.federated.config import DIGITS, Config, as_plain, differences, digest, load_config
from everyflop.apps.federated.data import Schema, read_dataset, read_train_and_test
from everyflop.apps.federated.rounds import Checkpoint, build_task, default_folder, sole_use_of
from everyflop.apps.federated.splits import split_indices
from everyflop.apps.federated.wire import Message, failure, printable
from everyflop.core.errors import EveryflopError, InputError

# What protects the site, and what picks the code that it runs, is never taken on the server's word.
MUST_MATCH = ("privacy", "secure_aggregation", "defence", "model")
LOCAL = ("data", "test_data", "device", "label", "ignore_columns")


class Site:
    def __init__(
        self, config: Config, name: str, partition: int | None, out: Path | None, say: Callable[[str], None]
    ) -> None:
        self._own, self._name, self._partition, self._say = config, name, partition, say
        whole = partition is None and config.data != DIGITS
        self._data = read_dataset(config.data, config) if whole else read_train_and_test(config)[0]
        self._fingerprint = digest([self._data.fingerprint(), partition])
        self.folder = out or default_folder(config, self._fingerprint, "client")
        self._client: Client | None = None
        self._plan = ""
        self._resources = ExitStack()
        self.outcome: Path | EveryflopError | None = None

    def __enter__(self) -> "Site":
        self._resources.enter_context(sole_use_of(self.folder))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def answer(self, request: Message) -> Message:
        """Sets `outcome` when the site is done: to its saved model, or to the reason that it cannot take part."""
        if request.kind == "refusal":
            self.outcome = EveryflopError(
                f"The server turned this client away: {printable(request.get('reason', str))}"
            )
            return Message("refusal")
        try:
            client = self._client_for(request)
        except EveryflopError as error:
            self.outcome = error
            # The full text may quote the site's data, so it stays here.
            return failure("its settings or its data do not fit the run; its own terminal says how")
        try:
            return self._handle(client, request)
        except EveryflopError as error:
            self._say(f"Did not answer: {error}.")
            return failure(str(error))
        except Exception as error:
            self._say(f"Failed with {type(error).__name__}: {error}")
            return failure(f"failed with {type(error).__name__}")

    def _handle(self, client: Client, request: Message) -> Message:
        if request.kind == "join":
            return Message("join", {"name": client.name})
        if request.kind == "finish":
            weights = client.personal_weights(request.vector("weights", len(client.task.weights)))
            self.outcome = client.task.save(weights, self.folder)
            return Message("finish")
        if request.kind == "train" and request.get("round", int) < client.record.last_round:
            # The server has begun anew. What was learned goes; the privacy that was spent stays spent.
            client.vectors.clear()
        reply = client.handle(request)
        if request.kind == "train":
            spent = f", epsilon {reply.fields['epsilon']:.2f} spent" if "epsilon" in reply.fields else ""
            self._say(f"Round {request.get('round', int)}: trained on {len(client.examples):,} examples{spent}.")
        return reply

    def _client_for(self, request: Message) -> Client:
        terms, schema = request.get("terms", dict[str, Any]), request.get("schema", Schema)
        plan = digest([terms, schema])
        if self._client is None or plan != self._plan:
            own = self._own.terms()
            if conflict := differences({key: own[key] for key in MUST_MATCH}, terms):
                raise InputError(f"This client's config and the server's disagree: {conflict}.")
            kept = {key: as_plain(getattr(self._own, key)) for key in (*MUST_MATCH, *LOCAL)}
            config = load_config(**terms | {"rounds": request.get("rounds", int)} | kept)
            self._client, self._plan = self._new_client(config, schema, request.get("name", str | None)), plan
        return self._client

    def _new_client(self, config: Config, schema: Schema, name: str | None) -> Client:
        task = build_task(config, schema)
        examples = task.encode(self._data)
        if self._partition is not None:
            if self._partition >= config.clients:
                raise InputError(f"--partition must be below the run's {config.clients} clients.")
            examples = examples[torch.from_numpy(split_indices(self._data.labels, config)[self._partition])]
        client = Client(name or self._name, task, examples, noise_seed=None)
        # A private site has one ledger, so that a server cannot get a fresh budget by changing a setting.
        folder = self.folder if config.privacy_for("example") else self.folder / digest([config.terms(), schema])[:8]
        checkpoint = Checkpoint(folder, config, digest([self._fingerprint, schema]), [client])
        checkpoint.resume()
        client.before_reply = checkpoint.save
        self._say(f"Joined as {printable(client.name)}.")
        return client
