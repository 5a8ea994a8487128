"""The packed encoder against transformers' ViT, which takes one sequence at a time."""

import torch
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoder

from everyflop.core.activations import GELU_TANH
from everyflop.layers.encoder import EncoderBatch
from everyflop.layers.linear import Linear
from everyflop.layers.weights import DenseWeight
from everyflop.models.encoder_spec import SIGLIP_NAMES, EncoderSpec
from everyflop.models.loading.encoder import load_encoder


class StateModules(dict):
    def tensor(self, name, *shape):
        return self[name]

    def linear(self, spec):
        weight, bias = (torch.cat([self[f"{name}.{kind}"] for name, _ in spec.parts]) for kind in ("weight", "bias"))
        return Linear(DenseWeight(weight), bias)


@torch.no_grad()
def test_packed_sequences_and_taps_match_each_sequence_alone():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 80, "num_hidden_layers": 3}
    oracle = SiglipEncoder(SiglipVisionConfig(**sizes, attn_implementation="eager")).eval()
    for parameter in oracle.parameters():
        parameter.normal_(0, 0.2)
    spec = EncoderSpec("layers", SIGLIP_NAMES, 3, 48, 2, 80, GELU_TANH, 1e-6)
    x, starts = torch.randn(30, 48), torch.tensor([0, 1, 21, 30], dtype=torch.int32)

    found, (first,) = load_encoder(StateModules(oracle.state_dict()), spec)(x.clone(), EncoderBatch(starts), taps=[0])
    alone = x[None].split([1, 20, 9], 1)
    torch.testing.assert_close(found, torch.cat([oracle(part).last_hidden_state[0] for part in alone]))
    torch.testing.assert_close(first, torch.cat([oracle.layers[0](part, None)[0] for part in alone]))
