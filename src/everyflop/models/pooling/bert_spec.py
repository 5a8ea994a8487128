"""config.json of BERT, RoBERTa and XLM-RoBERTa, which differ only in their positions and their classifier. No torch."""

from dataclasses import dataclass

from everyflop.core.activations import activation_named
from everyflop.models.encoder_spec import BERT_NAMES, EncoderSpec
from everyflop.models.fields import Fields

# With the start of each one's class names.
BERT_TYPES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


@dataclass(frozen=True)
class BertSpec:
    """A text's first token has row `first_position` of the table. `head` names the classifier's two layers."""

    encoder: EncoderSpec
    vocab_size: int
    positions: int
    first_position: int
    token_types: int
    head: tuple[str, str]

    @property
    def max_context(self) -> int:
        return self.positions - self.first_position


def read_bert(config: Fields) -> BertSpec:
    kind, hidden, heads = config.get("model_type"), config.count("hidden_size"), config.count("num_attention_heads")
    known = [BERT_TYPES[kind] + ending for ending in _ENDINGS]
    if not all(name in known for name in config.get("architectures", [])):
        config.refuse("architectures", f"supported: {', '.join(known)}")
    config.choice("position_embedding_type", ("absolute",), "absolute")
    config.forbid("is_decoder", "add_cross_attention", "quantization_config", "pruned_heads")
    if hidden % (8 * heads):
        config.refuse("num_attention_heads", "each head's share of hidden_size must be a multiple of 8")
    encoder = EncoderSpec(
        prefix="encoder.layer",
        names=BERT_NAMES,
        layer_count=config.count("num_hidden_layers"),
        hidden_size=hidden,
        heads=heads,
        mlp_width=config.count("intermediate_size"),
        activation=activation_named(config.get("hidden_act", "gelu")),
        norm_eps=config.number("layer_norm_eps", 1e-12),
        post_norm=True,
    )
    first = 0 if kind == "bert" else config.count("pad_token_id", 1, least=0) + 1
    head = ("pooler.dense", "classifier") if kind == "bert" else ("classifier.dense", "classifier.out_proj")
    positions = config.count("max_position_embeddings", 512, least=first + 1)
    return BertSpec(encoder, config.count("vocab_size"), positions, first, config.count("type_vocab_size", 2), head)
