"""What counts as a generator's draft."""

from everyflop.apps.rag.text.blocks import sentence_spans

# Qwen3 and its kin would spend the whole draft on reasoning. Other templates ignore this.
WITHOUT_REASONING = {"enable_thinking": False}


def draft_in(output: str, finish_reason: str | None) -> str:
    """Reasoning is no draft, finished or not. A sentence that was cut off may have lost its condition."""
    draft = output.rpartition("</think>")[2].partition("<think>")[0].strip()
    if finish_reason == "length" and (spans := sentence_spans(draft)):
        return draft[: spans[-1].start].rstrip()
    return draft
