"""PyTorch's side of tensor-cores.ts, which leaves the cases, their operands and its own results in a folder."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True

folder = Path(sys.argv[1])
plan = json.loads((folder / "cases.json").read_text())


def linear(op, x, weights, bias=None):
    if op == "conv":
        return F.conv2d(x, weights, padding=1)
    return x @ weights if bias is None else torch.addmm(bias, x, weights)


def compute(op, *operands):
    return F.gelu(linear(op, *operands)) if op == "gelu" else linear(op, *operands)


def round_ms(case, operands):
    if case.get("host"):
        start = time.perf_counter()
        compute(case["op"], *[operand.cuda() for operand in operands]).cpu()
        return 1000 * (time.perf_counter() - start)
    is_fresh = lambda at: case["op"] == "matmul" or at == 0
    sets = [[-x if is_fresh(at) else x for at, x in enumerate(operands)] for _ in range(plan["BURST"])]
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = [compute(case["op"], *each) for each in sets]
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / len(results)


def measure(index, case):
    tensors = load_file(folder / f"{index}.safetensors", device="cuda")
    ours, sampled, *rest = [tensors[str(at)] for at in range(len(tensors))]
    # The sampled rows lead a full-sized operand, so that PyTorch picks the kernel that is timed.
    x = torch.randn(case["shapes"][0], device="cuda", dtype=sampled.dtype)
    x[: len(sampled)] = sampled
    wide = [operand.double() for operand in (sampled, *rest)]
    exact = compute(case["op"], *wide)
    magnitudes = linear(case["op"], *[operand.abs() for operand in wide])
    theirs = compute(case["op"], x, *rest)[: len(sampled)]
    errors = [((result - exact).abs() / magnitudes).max().item() for result in (ours, theirs)]
    operands = [operand.cpu() if case.get("host") else operand for operand in (x, *rest)]
    round_ms(case, operands)
    warm_end = time.perf_counter() + plan["WARM_MS"] / 1000
    while time.perf_counter() < warm_end:
        round_ms(case, operands)
    times = [round_ms(case, operands) for _ in range(plan["ROUNDS"])]
    return {"ms": statistics.median(times), "errors": errors}


results = [measure(index, case) for index, case in enumerate(plan["cases"])]
print(json.dumps({"card": torch.cuda.get_device_name(), "version": torch.__version__, "results": results}))
