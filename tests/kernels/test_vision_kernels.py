"""The kernels that images add: the towers' rotary embedding, and paged attention that sees ahead."""

import pytest
import torch

from everyflop.kernels.attention.rotate_heads import Rotations, rotate_heads, rotate_heads_reference
from everyflop.kernels.elementwise.layer_norm import LayerNorm, layer_norm
from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.validation.attention_cases import step_case
from tests.engine.common import exactly, open_llm
from tests.kernels.devices import DEVICE, HALF, TOLERANCE, assert_rows_close, randn

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(("head_dim", "sections", "normed"), [(72, 1, False), (64, 1, False), (72, 2, True)])
def test_rotated_heads_match_the_reference(head_dim, sections, normed):
    qkv, rotations = randn(3, 3, 9, head_dim, dtype=HALF), Rotations(randn(3, head_dim), sections)
    norms, expected = Norm(randn(3, head_dim, dtype=HALF), 1e-6) if normed else None, qkv.float()
    rotate_heads(qkv, rotations, norms)
    rotate_heads_reference(expected, rotations, norms)
    assert_rows_close(qkv, expected, TOLERANCE[HALF])


def test_a_norm_that_is_not_centred_is_rms_norm():
    x, update, weight = randn(3, 72) + 2, randn(3, 72), randn(72)
    expected = torch.nn.functional.rms_norm(x + update, (72,), weight, 1e-6)
    assert_rows_close(layer_norm(x, LayerNorm(weight, None, 1e-6, False), update), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("window", [None, 24])
def test_paged_attention_sees_to_the_end_of_each_image(window):
    case = step_case("images", (2, 1), 32, ((33, 1), (600, 12), (170, 150)), window=window, dtype=HALF, spans=70)
    assert case.error(DEVICE) <= case.tolerance


@pytest.mark.slow
def test_a_step_with_an_image_matches_transformers_on_the_kernels(tmp_path, monkeypatch):
    from tests.vision.families import FAMILIES, PICTURES, TinyModel

    monkeypatch.setattr("everyflop.runner.inputs.MIN_FITTED_TOKENS", 32)
    model = TinyModel(FAMILIES["qwen3_vl"], tmp_path)
    prompt = model.prompt(PICTURES[1], before="a", after="b c d e")
    (result,) = open_llm(tmp_path, max_num_batched_tokens=64, max_num_seqs=2).generate(prompt, exactly(1, logprobs=5))
    assert 32 < len(result.prompt_token_ids) < 48 and model.error(prompt, result) < 1e-3
