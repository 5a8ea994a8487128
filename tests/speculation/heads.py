"""Tiny drafters with random weights, each saved by and checked against another implementation.

`drafts(known, count)` gives the logits of each of `count` greedy drafts after the `known` tokens.
"""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.oracle import load_oracle
from tests.tiny import VOCAB_SIZE, save_random_model, save_tiny_model, tiny_settings

# The package imports its data pipeline, which its models never call.
_SPECULATORS_PIPELINE = ("datasets", "hs_connectors", "loguru", "pydantic_settings")


@contextmanager
def _without_pipeline():
    absent = [name for name in _SPECULATORS_PIPELINE if name not in sys.modules]
    sys.modules.update({name: MagicMock() for name in absent})
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def import_speculators():
    import transformers.generation  # noqa: F401  It must not see the stand-ins.

    with _without_pipeline():
        return pytest.importorskip("speculators", reason="make test installs it")


def randomised(module, seed=1, usual_norm=1):
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 0.3 * noise + usual_norm if weight.ndim == 1 else 1.3 * noise * weight.shape[-1] ** -0.5
    return module.eval().requires_grad_(False)


def save(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def tapped(target, known, taps):
    states = target(torch.tensor([known]), output_hidden_states=True).hidden_states
    return torch.cat([states[index] for index in taps], 2)


def eagle3_drafts(head, target):
    def drafts(known, count):
        features, tokens, found = tapped(target, known[:-1], head.target_layer_ids), known[1:], []
        for step in range(count):
            seen = []
            with head.lm_head.register_forward_hook(lambda module, inputs, out, seen=seen: seen.append(out)):
                ids = torch.tensor([tokens])
                head(torch.nn.functional.pad(features, (0, 0, 0, step)), ids, ids * 0, ttt_steps=step + 1)
            found.append(torch.full((VOCAB_SIZE,), -torch.inf))
            found[-1][head.t2d if head.t2d is not None else slice(None)] = seen[step][0, len(known) - 2]
            tokens = [*tokens, int(found[-1].argmax())]
        return found

    return drafts


def eagle3(folder, family="llama", authors_layout=False, layers=1, **options):
    speculators = import_speculators()
    model = save_tiny_model(folder / "model", family, **({"num_hidden_layers": 4} if family == "llama" else {}))
    target, taps = load_oracle(model), [0, 1, 2] if family != "llama" else [2, 2, 1] if authors_layout else [1, 3]
    layer = transformers.LlamaConfig(**tiny_settings("llama", num_hidden_layers=layers), attn_implementation="eager")
    verifier = speculators.VerifierConfig(name_or_path=None, architectures=[])
    proposals = [speculators.proposals.greedy.GreedyTokenProposalConfig()]
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=200,
        eagle_aux_hidden_state_layer_ids=taps,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3", proposal_methods=proposals, default_proposal_method="greedy", verifier=verifier
        ),
        **{"norm_before_residual": not authors_layout} | options,
    )
    head = randomised(speculators.Eagle3DraftModel(config))
    ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[:200].sort().values
    head.d2t, head.t2d = ids - torch.arange(200), torch.zeros(VOCAB_SIZE, dtype=torch.bool).index_fill(0, ids, True)
    if authors_layout:
        head.embed_tokens.weight.data = target.get_input_embeddings().weight.data
        kept = {name: value for name, value in head.state_dict().items() if not name.startswith(("embed", "verifier"))}
        renamed = {name.replace("layers.0", "midlayer"): value for name, value in kept.items()}
        save(folder / "head", layer.to_dict() | {"draft_vocab_size": 200}, renamed)
    else:
        head.save_pretrained(folder / "head")
    settings = {"method": "eagle3", "model": str(folder / "head")}
    return SimpleNamespace(model=model, settings=settings, drafts=eagle3_drafts(head, target))


def dflash(folder, **options):
    dflash_model = pytest.importorskip("dflash.model", reason="make test installs it")
    model = save_tiny_model(folder / "model", "qwen3", num_hidden_layers=4)
    own = {"block_size": 4, "num_target_layers": 4, "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 2]}}
    config = transformers.Qwen3Config(**tiny_settings("qwen3") | own | options)
    head, target = randomised(dflash_model.DFlashDraftModel(config)), load_oracle(model)

    def drafts(known, count):
        features = dflash_model.extract_context_feature(
            target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states, head.target_layer_ids
        )
        block = target.get_input_embeddings()(torch.tensor([[known[-1], *[7] * count]]))
        hidden = head(torch.arange(len(known) + count)[None], noise_embedding=block, target_hidden=features)
        return list(head.compute_logits(hidden[0, 1:], target.lm_head))

    settings = {"method": "dflash", "model": save(folder / "head", config.to_dict(), head.state_dict())}
    return SimpleNamespace(model=model, settings=settings, drafts=drafts)


def own_head(folder, family):
    from transformers.modeling_layers import MtpLayer

    model, is_deepseek = save_tiny_model(folder / "model", family), not family.startswith("qwen")
    target = load_oracle(model)
    body, last = target.model, len(target.model.layers) - 1
    index = last if is_deepseek else target.config.layer_types.index("full_attention")
    head = MtpLayer(target.config, type(body.layers[index]), type(body.norm), index)
    head = randomised(head, usual_norm=int(is_deepseek))
    # The layer's own tensors get their published names by way of a whole model.
    twin = load_oracle(model)
    twin.model.layers[index].load_state_dict(head.mtp_block.state_dict())
    twin.save_pretrained(folder / "twin")
    own, source = f"model.layers.{last + 1}" if is_deepseek else "mtp.layers.0", f"layers.{index}."
    stored = load_file(folder / "twin" / "model.safetensors")
    tensors = {f"{own}.{name.split(source)[1]}": value for name, value in stored.items() if source in name}
    names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    names = [f"{own}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")] if is_deepseek else names
    parts = head.enorm, head.hnorm, head.eh_proj, head.post_norm
    tensors |= {f"{name}.weight": part.weight.data for name, part in zip(names, parts, strict=True)}
    whole = {name: value.clone() for name, value in (load_file(model / "model.safetensors") | tensors).items()}
    save_file(whole, model / "model.safetensors", {"format": "pt"})

    def drafts(known, count):
        states, tokens, found = body(torch.tensor([known[:-1]])).last_hidden_state, known[1:], []
        for _ in range(count):
            embedded, positions = body.embed_tokens(torch.tensor([tokens])), torch.arange(len(tokens))[None]
            embedded[:, 0] *= not is_deepseek
            turns = body.rotary_emb(embedded, positions.expand(3, 1, -1) if "qwen3_5" in family else positions)
            mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
            out = head(embedded, states, turns, mask, positions, None)[:, -1:]
            found.append(target.lm_head(out)[0, 0])
            states, tokens = torch.cat([states, out], 1), [*tokens, int(found[-1].argmax())]
        return found

    return SimpleNamespace(model=model, settings={"method": "mtp"}, drafts=drafts)


def assistant(folder, **options):
    model = save_tiny_model(folder / "model", "gemma4_text")
    sizes = {"hidden_size": 32, "num_kv_shared_layers": 3, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=tiny_settings("gemma4_text", **sizes), backbone_hidden_size=64, **options
    )
    saved = save_random_model(folder / "head", transformers.AutoModelForCausalLM, config)
    head, target = transformers.AutoModelForCausalLM.from_pretrained(saved).eval(), load_oracle(model)
    if head.masked_embedding:
        head.masked_embedding.token_ordering = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
        head.save_pretrained(saved)

    def drafts(known, count):
        out = target.model(torch.tensor([known[:-1]]), return_shared_kv_states=True)
        state, token, found, caches = out.last_hidden_state[:, -1:], known[-1], [], dict(out.shared_kv_states)
        # As a sliding layer's cache holds them when the next token comes.
        caches["sliding_attention"] = [
            part[:, :, 1 - config.text_config.sliding_window :] for part in caches["sliding_attention"]
        ]
        for _ in range(count):
            pair = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], 2)
            out = head(inputs_embeds=pair, position_ids=torch.tensor([[len(known) - 1]]), shared_kv_states=caches)
            logits = out.logits[0, 0]
            found.append(logits.masked_fill(logits == logits.min(), -torch.inf) if head.masked_embedding else logits)
            state, token = out.last_hidden_state, int(logits.argmax())
        return found

    return SimpleNamespace(model=model, settings={"model": str(saved)}, drafts=drafts)


HEADS = {
    "eagle3": eagle3,
    "eagle3 authors' layout": lambda folder: eagle3(folder, authors_layout=True),
    "eagle3 every norm": lambda folder: eagle3(folder, layers=2, norm_before_fc=True, norm_output=True),
    "eagle3 on windows": lambda folder: eagle3(folder, "gemma3_text", fc_norm=True),
    "dflash": dflash,
    "dflash with a window": lambda folder: dflash(
        folder, use_sliding_window=True, sliding_window=12, layer_types=["sliding_attention", "full_attention"]
    ),
    "qwen3.5": lambda folder: own_head(folder, "qwen3_5_text"),
    "qwen3.5 moe": lambda folder: own_head(folder, "qwen3_5_moe_text"),
    "deepseek v3": lambda folder: own_head(folder, "deepseek_v3"),
    "qwen3-next": lambda folder: own_head(folder, "qwen3_next"),
    "glm-4.5": lambda folder: own_head(folder, "glm4_moe"),
    "assistant": assistant,
    "assistant with clusters": lambda folder: assistant(
        folder, use_ordered_embeddings=True, num_centroids=16, centroid_intermediate_top_k=4
    ),
}
