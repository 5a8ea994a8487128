"""transformers, as the independent answer."""

import torch
import transformers


def load_oracle(folder, adapter=None, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if getattr(model.config, "attn_logit_softcapping", None):
        # Its default attention leaves the cap out.
        model.set_attn_implementation("eager")
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


@torch.no_grad()
def all_logprobs(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)


def greedy(model, prompt, count):
    """With no cache: each token comes from a whole forward pass."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(all_logprobs(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
