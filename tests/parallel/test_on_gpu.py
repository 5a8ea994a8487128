"""What one card can show: ranks that share it over gloo, and NCCL inside the graphs."""

import pytest
import torch
import torch.distributed as dist

from everyflop.core.errors import InputError
from everyflop.core.ranks import Place
from everyflop.distributed.collectives import Group, Links
from everyflop.engine.startup import Startup
from everyflop.models.loading.sharded.loader import RankLoader
from everyflop.models.sharding.share import share_of
from tests.engine.common import open_llm
from tests.parallel.common import answers, assert_same, sizes

pytestmark = pytest.mark.gpu

SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 64}


def test_nccl_collectives_are_captured_in_the_graphs(tiny, monkeypatch):
    expected = answers(open_llm(tiny, **SMALL))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    group = Group.nccl(dist.HashStore(), 0, 1)
    backend, captured = group.backend, []

    class Recording:
        def __getattr__(self, name):
            return getattr(backend, name)

        def allreduce(self, *arguments):
            captured.append(torch.cuda.is_current_stream_capturing())
            return backend.allreduce(*arguments)

    def loader(self, checkpoint):
        share = share_of(self.spec, Place(0, 1, 1))
        return RankLoader(share, Links(group, group), checkpoint, self.dtype, self.max_length)

    group.backend = Recording()
    monkeypatch.setattr(Startup, "loader", loader)
    llm = open_llm(tiny, **SMALL)
    graphs, calls = llm.engine.runner.graphs, len(captured)
    # One for the embedding, and two in each of the two layers.
    assert sum(captured) == 5 * sum(key[0] in ("forward", "decode", "shared") for key in graphs) > 0
    assert_same(answers(llm), expected)
    assert len(captured) == calls
    group.broadcast(llm.engine.runner.state.words, 0)
    graphs.clear()
    group.abort()


@pytest.mark.parametrize("division", [sizes(2), sizes(1, 2)], ids=["tensor", "pipeline"])
def test_two_ranks_on_one_card_match_one_rank(tiny, monkeypatch, division):
    expected = answers(open_llm(tiny, **SMALL))
    monkeypatch.setenv("EVERYFLOP_COLLECTIVES", "gloo")
    llm = open_llm(tiny, **SMALL, **division)
    assert llm.engine.runner.device.type == "cuda"
    assert_same(answers(llm), expected)
    llm.engine.close()


def test_more_ranks_than_cards_are_refused(tiny):
    with pytest.raises(InputError, match="GPUs on this machine"):
        open_llm(tiny, **sizes(1, torch.cuda.device_count() + 1))
