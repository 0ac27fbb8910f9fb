"""Loads the GPU with PyTorch products while the latest line on stdin is `true`, and answers each once it has."""
import json
import select
import sys

import torch

matrix = torch.randn(4096, 4096, device="cuda")
(matrix @ matrix).sum().item()
is_loading = False
while True:
    if select.select([sys.stdin], [], [], 0 if is_loading else None)[0]:
        line = sys.stdin.readline()
        if not line:
            break
        is_loading = json.loads(line)
        print(json.dumps(is_loading), flush=True)
    if is_loading:
        for _ in range(4):
            matrix @ matrix
        torch.cuda.synchronize()
