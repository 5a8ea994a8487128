"""A one-layer Llama whose weights make it follow a script, so that a real engine can say what a test needs.

One attention head finds the cue, and the others each fetch one of the latest tokens. A neuron of the MLP fires on a cue
and some latest tokens, and names the next token.
"""

import json
from itertools import count
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

HEAD = 32
_ROPE_THETA = 1e12
# Scores this far apart leave the loser no weight, even summed over a whole context.
_GAP = 40


def _next_tokens(before, answer):
    """The shortest run of latest tokens that tells each next one."""
    tokens, rules = before + answer, {}
    for place in range(len(before), len(tokens)):
        for length in count(1):
            assert length <= place, "the answer repeats too much of itself"
            run = tokens[place - length : place]
            if all(
                tokens[at] == tokens[place] for at in range(len(before), len(tokens)) if tokens[:at][-length:] == run
            ):
                break
        rules[tuple(run)] = tokens[place]
    return rules


def save_scripted_checkpoint(folder, lines, opening, context):
    """`folder` has the tokenizer's files. Each of `lines` is a cue and an answer, with its end token.

    The last line whose cue is in the context is spoken, or else the first. `opening` is how every prompt ends.
    """
    folder = Path(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(cue, normalized=False) for cue, _ in lines[1:]])
    tokenizer.save(str(folder / "tokenizer.json"))
    before = tokenizer.encode(opening, add_special_tokens=False).ids
    rules = [
        (line, run, token)
        for line, (_, answer) in enumerate(lines)
        for run, token in _next_tokens(before, tokenizer.encode(answer, add_special_tokens=False).ids).items()
    ]
    cues = [tokenizer.token_to_id(cue) for cue, _ in lines[1:]]
    weights = _weights(tokenizer.get_vocab_size(), cues, rules)
    save_file(
        {name: np.ascontiguousarray(one, np.float32) for name, one in weights.items()}, folder / "model.safetensors"
    )
    vocabulary, hidden = weights["lm_head.weight"].shape
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": 1,
        "num_attention_heads": len(weights["model.layers.0.self_attn.q_proj.weight"]) // HEAD,
        "head_dim": HEAD,
        "rope_theta": _ROPE_THETA,
        "rms_norm_eps": 1e-9,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id(json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _weights(vocabulary, cues, rules):
    """The residual stream holds a 1, the token's line if it is a cue, a code for each latest token, the line that is
    spoken, and the next token."""
    heads, lines = max(len(run) for _, run, _ in rules), len(cues) + 1
    spoken_tokens = sorted({token for _, _, token in rules})
    own_line, codes_at = 1, 1 + lines
    spoken_line = codes_at + heads * HEAD
    next_token = spoken_line + lines
    hidden, neurons = (-(-size // 64) * 64 for size in (next_token + len(spoken_tokens), len(rules)))
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (vocabulary, HEAD))

    embedding = np.zeros((vocabulary, hidden), np.float32)
    embedding[:, 0] = embedding[:, own_line] = 1
    embedding[:, codes_at : codes_at + HEAD] = codes
    embedding[cues, own_line : own_line + lines] = np.eye(lines)[1:]

    query, key, value, output = np.zeros((4, heads, HEAD, hidden))
    # The slowest pair of a head does not turn at all.
    query[0, -1, 0], key[0, -1, own_line : own_line + lines] = HEAD**0.5, _GAP * np.arange(lines)
    value[0, :lines, own_line : own_line + lines] = output[0, :lines, spoken_line:next_token] = np.eye(lines)
    speeds = _ROPE_THETA ** (-np.arange(0, HEAD, 2) / HEAD)
    for back in range(1, heads):
        # Every pair lines up at this distance alone.
        query[back, :, 0] = 2 * _GAP * HEAD**0.5 * np.concatenate([np.cos(back * speeds), -np.sin(back * speeds)])
        key[back, : HEAD // 2, 0] = 1
        value[back, :, codes_at : codes_at + HEAD] = np.eye(HEAD)
        output[back, :, codes_at + back * HEAD : codes_at + (back + 1) * HEAD] = np.eye(HEAD)

    gate, up, down = np.zeros((3, neurons, hidden))
    for neuron, (line, run, token) in enumerate(rules):
        gate[neuron, codes_at : codes_at + len(run) * HEAD] = 4 * codes[list(run[::-1])].ravel()
        gate[neuron, spoken_line + line], gate[neuron, 0] = 4 * HEAD, 16 - 4 * HEAD * (len(run) + 1)
        up[neuron, 0], down[neuron, next_token + spoken_tokens.index(token)] = 1 / 16, 1

    head = np.zeros((vocabulary, hidden), np.float32)
    head[spoken_tokens, next_token + np.arange(len(spoken_tokens))] = 25 * _GAP
    layer = {"self_attn.o_proj": output.reshape(-1, hidden).T, "mlp.gate_proj": gate, "mlp.up_proj": up}
    layer |= {
        f"self_attn.{name}_proj": one.reshape(-1, hidden) for name, one in zip("qkv", (query, key, value), strict=True)
    }
    # Each norm's input always has the same length, which its weight gives back.
    layer["input_layernorm"] = np.full(hidden, ((2 + HEAD) / hidden) ** 0.5)
    layer["post_attention_layernorm"] = np.full(hidden, ((3 + heads * HEAD) / hidden) ** 0.5)
    return {
        **{f"model.layers.0.{name}.weight": one for name, one in (layer | {"mlp.down_proj": down.T}).items()},
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": layer["post_attention_layernorm"],
        "lm_head.weight": head,
    }
