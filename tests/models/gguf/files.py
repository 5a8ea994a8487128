"""Small GGUF files, written by the `gguf` library, each beside a checkpoint of the weights that the library reads."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.kernels.gemm.gguf_blocks import random_blocks
from tests.engine.common import exactly, random_ids, run
from tests.oracle import all_logprobs
from tests.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, MARKERS, SPECIAL_TOKENS, save_tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}


def write_model(folder, family, types, split_tensors=0, origin=torch.float32, **settings):
    """`types` maps a part of a tensor's name to its type. Returns the first file. The checkpoint is in `folder`."""
    save_tiny_model(folder, family, **SIZES | settings)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    architecture = ARCHITECTURES[family]
    writer = gguf.GGUFWriter(folder / "tiny.gguf", gguf.MODEL_ARCH_NAMES[architecture], split_max_tensors=split_tensors)
    add_sizes(writer, config)
    add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text())["model"])
    names, stacks = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for seed, name in enumerate(sorted(weights, key=lambda name: (len(name), name))):
        parts = name.split(".")
        own = names.get_name(".".join(parts[:5] + parts[6:] if "experts" in parts else parts), (".weight",))
        kind = next((kind for part, kind in types.items() if part in own and "norm" not in own), "F32")
        stored = encoded(weights[name].to(origin).float(), kind, seed)
        weights[name] = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]).copy())
        if family == "llama" and parts[-2] in ("q_proj", "k_proj"):
            stored = (
                stored.reshape(-1, 2, config["head_dim"] // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
            )
        stacks.setdefault((own, kind), []).append(stored)
    for (name, kind), members in stacks.items():
        stored = np.stack(members) if "_exps" in name else members[0]
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return finish(writer)


def finish(writer):
    paths = writer.format_shard_names(writer.path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths[0]


def encoded(values, kind, seed):
    """The library cannot round to the K types, so those get random blocks."""
    if kind in BLOCK_TYPES and BLOCK_TYPES[kind].block == 256:
        return random_blocks(kind, *values.shape, values.device, torch.Generator().manual_seed(seed)).numpy()
    return gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[kind])


def add_sizes(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    if experts := config.get("num_experts", config.get("num_local_experts")):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def add_vocabulary(writer, model):
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in SPECIAL_TOKENS else 4 if token in MARKERS else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(EOS_TOKEN_ID)
    writer.add_chat_template(CHAT_TEMPLATE)


def rewritten(path, out, expanded=False, keys=None, without=()):
    """A copy with other `keys`, where None removes one."""
    reader, keys = gguf.GGUFReader(path), keys or {}
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")} | keys
    writer = gguf.GGUFWriter(out, fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if expanded:
            writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        elif tensor.name not in without:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return finish(writer)


def own_logprobs(llm, prompt=None):
    """A prompt with a few tokens decoded after it, and the logprob of each but the first."""
    prompt = prompt or random_ids(60)
    (result,) = run(llm, [prompt], exactly(4, prompt_logprobs=0, logprobs=0))
    tokens, tables = prompt + result.outputs[0].token_ids, result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return tokens, torch.tensor([table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)])


def logprob_errors(llm, oracle, prompt=None):
    tokens, ours = own_logprobs(llm, prompt)
    return (ours - all_logprobs(oracle, tokens[:-1]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]).abs()
