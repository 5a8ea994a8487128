"""Seconds from the end of the imports to the first token, with dummy weights. Run it twice, so that kernels are cached.

python -m benchmarks.startup CONFIG_FOLDER results.json
"""

import sys
import time
from pathlib import Path

from everyflop import LLM, SamplingParams
from everyflop.bench.provenance import provenance
from everyflop.support.files import write_json

if __name__ == "__main__":
    start = time.perf_counter()
    llm = LLM(sys.argv[1], load_format="dummy")
    llm.generate({"prompt_token_ids": list(range(128))}, SamplingParams(max_tokens=1))
    seconds = time.perf_counter() - start
    print(f"{seconds:.2f} s to the first token")
    record = {"format": "everyflop.startup", "format_version": 1, **provenance(llm.engine.info.device_name)}
    write_json(Path(sys.argv[2]), record | {"seconds": seconds})
