"""Published checkpoints against sentence-transformers, in float32."""

import numpy as np
import pytest

from everyflop import LLM

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}, "use_tqdm": False}
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  Spaces before,\ta tab, and a line's end\n",
    "ÜNÏCÖDE façade, 東京の天気, emoji 🙂, and [SEP] [MASK] </s> spelled out",
    "def f(x):\n    return x ** 2  # squares",
    "x",
    " ".join(f"Line {number} of a report that is longer than any of these models reads." for number in range(45)),
]


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_match(model):
    from sentence_transformers import SentenceTransformer

    found = np.stack([result.outputs.data for result in LLM(model, dtype="float32").embed([*TEXTS, ""], **CUT)])
    worst = abs(found - SentenceTransformer(model, device="cpu").encode([*TEXTS, ""], batch_size=2)).max()
    print(f"{model}: {worst:.1e}")
    assert worst < TOLERANCE


def test_a_cross_encoders_scores_match():
    from sentence_transformers import CrossEncoder

    model, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [(TEXTS[0], text) for text in TEXTS] + [(TEXTS[-1],) * 2]
    found = [result.outputs.score for result in LLM(model, dtype="float32").score(*zip(*pairs, strict=True), **CUT)]
    worst = abs(found - CrossEncoder(model, device="cpu").predict(pairs, batch_size=2)).max()
    print(f"{model}: {worst:.1e}")
    assert worst < TOLERANCE
