"""vLLM's framing, over gloo. tests/rollouts/test_on_gpu.py has the CUDA handles."""

import ctypes
import pickle

import pytest
import torch

from everyflop import InputError
from everyflop.core import weight_transfer
from everyflop.distributed.framing import broadcasts
from everyflop.distributed.nccl import id_in_pickle
from tests.engine.common import open_llm
from tests.parallel.common import threaded_llm
from tests.rollouts.common import answer, assert_from, connect, listing, together, weights_in

LIMIT = 20_000


class NcclId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def gloo(version, **settings):
    return {"weight_transfer_config": {"backend": "gloo", "trainer_vllm_version": version, **settings}}


def broadcast(llm, trainer, weights, packing, info=None):
    llm.start_weight_update()
    info = listing(weights) if info is None else info
    together(lambda: llm.update_weights({"update_info": info}), lambda: trainer.send(weights.values(), packing, LIMIT))
    llm.finish_weight_update()


@pytest.mark.parametrize(
    ("packing", "lengths"),
    # What vLLM 0.35's and 0.32's own code broadcasts for these tensors, with a limit of 100 bytes.
    [("split", [96, 90, 96, 96, 66]), ("whole", [112, 308, 2]), ("unpacked", [6, 106, 58, 250, 2])],
)
def test_the_broadcasts_have_vllms_lengths(packing, lengths):
    assert [pieces[-1].end for pieces in broadcasts([6, 0, 106, 58, 250, 2], packing, 100)] == lengths


def test_the_nccl_id_is_read_without_running_the_pickle(tmp_path):
    class Planted:
        def __reduce__(self):
            return (tmp_path / "ran").write_bytes, (bytes(128),)

    octets = bytes(range(128))
    assert id_in_pickle(pickle.dumps(NcclId.from_buffer_copy(octets))) == octets
    assert id_in_pickle(pickle.dumps(Planted())) == bytes(128) and not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="no NCCL id"):
        id_in_pickle(pickle.dumps("id"))


@pytest.mark.parametrize(
    ("version", "packing", "at_init"),
    [("0.35.0", "split", True), ("0.34.1", "whole", True), (None, "whole", False), (None, "unpacked", False)],
)
def test_each_packing_carries_the_weights(old, new, old_oracle, new_oracle, version, packing, at_init):
    llm, settings = open_llm(old, **gloo(version)), {"packed": packing != "unpacked", "packed_buffer_size_bytes": LIMIT}
    trainer = connect(llm.init_weight_transfer_engine, **settings if at_init else {})
    # Of 3 bytes, and of no use: all that follows it lies oddly.
    odd = {"model.rotary_emb.inv_freq": torch.ones(3, dtype=torch.uint8)}
    weights = odd | {name: tensor.double() if "norm" in name else tensor for name, tensor in weights_in(new).items()}
    broadcast(llm, trainer, weights, packing, listing(weights) | ({} if at_init else settings))
    assert_from(new_oracle, *answer(llm))
    # vLLM does not list the same tensors again.
    weights |= {name: tensor.to(weights[name].dtype) for name, tensor in weights_in(old).items()}
    broadcast(llm, trainer, weights, packing, {"names": [], "dtype_names": [], "shapes": []})
    assert_from(old_oracle, *answer(llm))


def test_a_packing_is_never_guessed(old, monkeypatch):
    def absent(name):
        raise weight_transfer.metadata.PackageNotFoundError

    llm = open_llm(old, **gloo(None))
    monkeypatch.setattr(weight_transfer.metadata, "version", absent)
    with pytest.raises(InputError, match="trainer_vllm_version"):
        llm.init_weight_transfer_engine({"init_info": {"packed": True}})


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "falls silent"])
def test_a_trainer_that_stops_half_way_leaves_the_old_weights_and_another_can_come(
    old, new, old_oracle, new_oracle, dies
):
    llm, weights = open_llm(old, **gloo(None, timeout_s=60 if dies else 2)), weights_in(new)
    trainer = connect(llm.init_weight_transfer_engine)

    def half():
        trainer.send(list(weights.values())[:9], "unpacked")
        return dies and trainer.close()

    llm.start_weight_update()
    with pytest.raises(InputError, match="could not hear from the trainer"):
        together(lambda: llm.update_weights({"update_info": listing(weights)}), half)
    with pytest.raises(InputError, match="No update is under way"):
        llm.finish_weight_update()
    assert_from(old_oracle, *answer(llm))
    trainer.close()
    broadcast(llm, connect(llm.init_weight_transfer_engine), weights, "unpacked")
    assert_from(new_oracle, *answer(llm))


def test_every_tensor_parallel_rank_joins_the_trainers_group(old, new, new_oracle):
    with threaded_llm(old, tensor_parallel_size=2, **gloo("0.35")) as llm:
        trainer = connect(llm.init_weight_transfer_engine, 2, packed=True, packed_buffer_size_bytes=LIMIT)
        broadcast(llm, trainer, weights_in(new), "split")
        assert_from(new_oracle, *answer(llm))
