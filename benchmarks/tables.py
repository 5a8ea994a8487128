"""Runs `everyflop bench throughput` for each row of the speed tables, a fresh process each.

python -m benchmarks.tables CONFIG_FOLDER RESULTS_FOLDER [ROW...]
"""

import subprocess
import sys

FP8 = "--quantization fp8 --kv-cache-dtype fp8 --max-num-seqs 2048"
BATCH_1 = "--input-len 128 --output-len 256 --num-prompts 3 --max-num-seqs 1"
ROWS = {
    "bf16_batch_1": BATCH_1,
    "bf16_128_concurrent": "--input-len 12 --output-len 256 --num-prompts 384 --max-num-seqs 128",
    "bf16_128_128": "--input-len 128 --output-len 128 --num-prompts 4096",
    "fp8_batch_1": f"--quantization fp8 {BATCH_1}",
    "w4a16_batch_1": f"--quantization w4a16 {BATCH_1}",
    "nvfp4_batch_1": f"--quantization nvfp4 {BATCH_1}",
    "fp8_128_128": f"{FP8} --input-len 128 --output-len 128 --num-prompts 4096",
    "fp8_2048_128": f"{FP8} --input-len 2048 --output-len 128 --num-prompts 768",
    "fp8_1000_1000": f"{FP8} --input-len 1000 --output-len 1000 --num-prompts 900",
}

if __name__ == "__main__":
    model, results, *chosen = sys.argv[1:]
    failed = False
    for name in chosen or ROWS:
        print(f"## {name}", flush=True)
        command = [sys.executable, "-m", "everyflop", "bench", "throughput", "--model", model, "--load-format", "dummy"]
        failed |= subprocess.run([*command, *ROWS[name].split(), "--json", f"{results}/{name}.json"]).returncode != 0
    sys.exit(failed)
