"""The connector's rates on a GPU, against a plain copy from pinned memory. docs/vllm.md has the method."""

import os
import statistics
import time

import numpy as np
import torch

from tests.gpu.rig import Model, Rank, random_layers
from tests.harness import LocalCluster

# One rank's layers, and the bytes of a layer's page of 16 tokens.
SHAPES = {"Qwen3-8B": (36, 64 << 10), "Llama-70B, one of 8 ranks": (80, 8 << 10)}
JOB_BYTES = 1 << 30
NUM_ROUNDS = 7
NUM_PRODUCTS = 1000


def seconds(work):
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def measure(cluster, model, num_layers, page_bytes):
    """Median seconds by kind of work, and the bytes that each moves."""
    num_blocks = JOB_BYTES // (num_layers * page_bytes)
    layers = random_layers("cuda", num_layers, 2 * num_blocks, page_bytes)
    sources, targets = np.random.default_rng(0).permutation(2 * num_blocks).reshape(2, -1)
    pinned = torch.ones(num_blocks * num_layers * page_bytes, dtype=torch.uint8).pin_memory()
    on_device, times = pinned.cuda(), {}

    def copy():
        on_device.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize()

    def move(is_busy=False, **jobs):
        rank.begin(**jobs)
        if is_busy:
            model.launch()
        assert rank.finish() == num_blocks

    def run_model(work=model.launch):
        work()
        torch.cuda.synchronize()

    with Rank(cluster, layers) as rank:
        for chain in range(NUM_ROUNDS + 1):
            works = {
                "copy": copy,
                "save": lambda chain=chain: move(saves=[(chain, sources)]),
                "load": lambda chain=chain: move(loads=[(chain, targets)]),
                "busy load": lambda chain=chain: move(True, loads=[(chain, targets)]),
                "model": run_model,
                "model and load": lambda chain=chain: run_model(lambda: move(True, loads=[(chain, targets)])),
            }
            for name, work in works.items():
                times.setdefault(name, []).append(seconds(work))
                if name.endswith("load"):
                    with torch.inference_mode():
                        assert all(torch.equal(layer[sources], layer[targets]) for layer in layers)
                        for layer in layers:
                            layer[targets] = 0
    return {name: statistics.median(each[1:]) for name, each in times.items()}, len(pinned)


def main():
    model = Model(torch.device("cuda"), NUM_PRODUCTS)
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}\n")
    print("| Pages of | Pinned copy | Load | Load beside a busy model | Time that the model loses | Save |")
    print("|---|---|---|---|---|---|")
    with LocalCluster(memory_bytes=3 * JOB_BYTES) as cluster:
        os.environ["KVCLUSTER_SECRET"] = cluster.run.secret
        for name, shape in SHAPES.items():
            times, num_bytes = measure(cluster, model, *shape)
            copy, load, busy_load, save = (
                f"{num_bytes / times[work] / 1e9:.1f} GB/s"
                + f" ({times['copy'] / times[work]:.2f}x)" * (work != "copy")
                for work in ("copy", "load", "busy load", "save")
            )
            lost_ms = 1000 * (times["model and load"] - times["model"])
            print(f"| {name} | {copy} | {load} | {busy_load} | {lost_ms:.0f} ms | {save} |")


if __name__ == "__main__":
    main()
