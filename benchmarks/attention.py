"""Time and peak memory of the attention bench, forward and backward, on long causal sequences."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.corpus import print_table

HEAD_SIZE = 128
CASES = [(8192, 8, 2, "float32"), (8192, 8, 2, "float64"), (8192, 8, 2, "bfloat16")]


def measure(tokens: int, heads: int, key_heads: int, dtype: str) -> list[str]:
    import torch

    from bench_functions.fusion import TABLES

    torch.set_num_threads(1)
    sizes = (heads, key_heads, key_heads)
    leaves = [torch.randn(tokens, 1, n * HEAD_SIZE, dtype=getattr(torch, dtype), requires_grad=True) for n in sizes]
    options = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1), "scale": HEAD_SIZE**-0.5}
    started = time.process_time()
    output = TABLES["pytorch"]["NPU.npu_fusion_attention"].reference(*leaves, heads, "SBH", sparse_mode=2, **options)[0]
    output.square().sum().backward()
    seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [str(tokens), f"{heads} / {key_heads}", dtype, f"{seconds:.1f}", f"{peak / 2**30:.2f}"]


def main() -> None:
    rows = []
    for case in CASES:
        with ProcessPoolExecutor(1) as process:  # a peak of its own
            rows.append(process.submit(measure, *case).result())
    print_table(["Tokens", "Query / key heads", "dtype", "CPU seconds", "Peak GiB"], rows)


if __name__ == "__main__":
    main()
