"""PyTorch's side of pytorch.ts: answers each line with the milliseconds of one product."""

import sys
import time

import torch

a, b = torch.randn(2, int(sys.argv[1]), int(sys.argv[1]))
for _ in sys.stdin:
    start = time.perf_counter()
    a @ b
    ms = 1000 * (time.perf_counter() - start)
    # Its threads spin for a while, which would slow the other side.
    time.sleep(0.25)
    print(ms, flush=True)
