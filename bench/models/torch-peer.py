"""The networks of networks.ts in eager PyTorch on a GPU, in true f32. It speaks as peer.ts does."""

import json
import resource
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True

folder, network, batch = sys.argv[1:4]


def load(name):
    return {key: torch.from_numpy(array).cuda() for key, array in np.load(f"{folder}/{name}.npz").items()}


w = load(network)
inputs = load(f"{network}-{batch}")


def linear(name, x):
    return F.linear(x, w[name + ".weight"].T, w[name + ".bias"])


def mnist(images):
    x = images
    for name, pool in (("conv1", 2), ("conv2", 3)):
        x = F.max_pool2d(F.conv2d(x, w[name + ".weight"], w[name + ".bias"], padding=2).relu_(), pool)
    return linear("dense", x.flatten(1))


def normalised_conv(name, x, stride=1):
    filters = w[name + ".weight"]
    y = F.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
    return F.batch_norm(y, w[name + ".mean"], w[name + ".variance"], w[name + ".scale"], w[name + ".bias"])


def resnet50(images):
    x = F.max_pool2d(normalised_conv("stem", images, 2).relu_(), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name = f"{stage}.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            y = normalised_conv(name + ".narrow", x).relu_()
            y = normalised_conv(name + ".mix", y, stride).relu_()
            y = normalised_conv(name + ".widen", y)
            x = y.add_(normalised_conv(name + ".shortcut", x, stride) if block == 0 else x).relu_()
    return linear("dense", x.mean((2, 3)))


def layer_norm(name, x):
    return F.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"])


def encoder(ids, mask):
    mask = mask.float()
    mask_bias = (1 - mask[:, None, None]) * -10000
    x = layer_norm("norm", F.embedding(ids, w["words"]) + w["places"][: ids.shape[1]])
    for layer in range(6):
        heads = (linear(f"{layer}.{part}", x).unflatten(2, (12, -1)).transpose(1, 2) for part in ("query", "key", "value"))
        mixed = F.scaled_dot_product_attention(*heads, mask_bias).transpose(1, 2).flatten(2)
        x = layer_norm(f"{layer}.norm1", linear(f"{layer}.out", mixed) + x)
        x = layer_norm(f"{layer}.norm2", linear(f"{layer}.down", F.gelu(linear(f"{layer}.up", x))) + x)
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


forward = {"mnist": mnist, "resnet50": resnet50, "encoder": encoder}[network]

with torch.inference_mode():
    for line in sys.stdin:
        times = []
        end = time.perf_counter() + float(line) / 1000
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            output = forward(**inputs).cpu()
            times.append((time.perf_counter() - start) * 1000)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"timesMs": times, "peakBytes": peak, "output": output.flatten().tolist()}), flush=True)
