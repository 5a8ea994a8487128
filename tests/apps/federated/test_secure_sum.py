import itertools
import random

import pytest
import torch

from everyflop.apps.federated.secure_sum import MaskingClient, RoundFailed, deal_shares, join_shares, secure_sum
from everyflop.apps.federated.wire import Message
from everyflop.core.errors import EveryflopError
from tests.apps.federated.helpers import record_updates, simulate, train_request

STAGES = ["keys", "share", "train", "reveal"]


def masked_sum(vectors, leaves_at):
    clients = {name: MaskingClient(name) for name in vectors}

    def answer(name, request):
        if request.kind == "train":
            return Message("train", {}, {"update": clients[name].mask(request, vectors[name])})
        return clients[name].announce() if request.kind == "keys" else getattr(clients[name], request.kind)(request)

    def ask(requests, read):
        present = {name: request for name, request in requests.items() if leaves_at.get(name) != request.kind}
        return {name: read(Message.decode(answer(name, request).encode())) for name, request in present.items()}

    return *secure_sum(ask, dict.fromkeys(vectors, Message("train")), 50), clients


def ten_vectors():
    # On the fixed-point grid, so that the sums can be equal and not only close.
    generator = torch.Generator().manual_seed(0)
    return {f"site-{n}": torch.randint(-(10**9), 10**9, (50,), generator=generator).double() / 2**20 for n in range(10)}


@pytest.mark.parametrize("stages", [[stage] * 3 for stage in STAGES] + [STAGES[1:], STAGES[:3]])
def test_masked_sum_equals_plain_sum_when_three_of_ten_drop_out(stages):
    vectors = ten_vectors()
    leaves_at = dict(zip(random.Random(str(stages)).sample(sorted(vectors), 3), stages, strict=True))
    total, counted, _ = masked_sum(vectors, leaves_at)
    assert counted == [name for name in vectors if leaves_at.get(name, "reveal") == "reveal"]
    assert torch.equal(total, sum(vectors[name] for name in counted))


def test_no_sum_comes_out_once_half_are_gone():
    with pytest.raises(RoundFailed, match="needs 6 clients, and 5 answered"):
        masked_sum(ten_vectors(), {f"site-{n}": "train" for n in range(5)})


def test_a_client_reveals_once_only():
    vectors = ten_vectors()
    _, _, clients = masked_sum(vectors, {})
    with pytest.raises(EveryflopError, match="out of turn"):
        clients["site-0"].reveal(Message("reveal", {"arrived": sorted(vectors)[:-1]}))


def test_any_three_of_five_shares_give_the_secret_and_two_do_not():
    secret = bytes(range(32))
    shares = list(enumerate(deal_shares(secret, 5, 3), start=1))
    assert {join_shares(dict(some)) for some in itertools.combinations(shares, 3)} == {secret}
    with pytest.raises(RoundFailed):
        join_shares(dict(shares[:2]))


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_masked_training_with_dropouts_gives_the_plain_weights(algorithm):
    settings = {"clients": 10, "dropout": 0.25, "alpha": 1.0, "algorithm": algorithm, "rounds": 2}
    plain, masked = simulate(**settings), simulate(**settings, secure_aggregation=True)
    sent = record_updates(masked)
    rounds = masked.run()["rounds"]
    assert any(row["dropped"] for row in rounds)
    assert [row["clients"] for row in rounds] == [row["clients"] for row in plain.run()["rounds"]]
    torch.testing.assert_close(masked.coordinator.weights, plain.coordinator.weights)
    for update in sent.values():
        # Uniform over 64 bits has a mean magnitude of 2^62. An update alone would not pass 2^40.
        assert update.double().abs().mean() / 2**62 == pytest.approx(1, abs=0.1)


def test_a_client_with_nan_is_dropped_before_it_spoils_the_masked_sum():
    simulation = simulate(secure_aggregation=True)
    simulation.clients[0].examples.inputs[0] = torch.nan
    report = simulation.coordinator.run_round()
    assert report.clients == 3 and "NaN" in report.dropped["client-0"]


def test_a_client_that_expects_masks_sends_nothing_plain():
    simulation = simulate(secure_aggregation=True)
    with pytest.raises(EveryflopError, match="without masks"):
        simulation.clients[0].handle(train_request(simulation.coordinator.weights))
