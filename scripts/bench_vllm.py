"""Time to first token on the CPU: cold, from kvcluster, from vLLM's own cache and from its example connector.

Run it with the Python of `scripts/test-vllm install`, on a machine that does nothing else.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

BLOCK_SIZE = 128
HITS_PER_ROUND = 3
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
llm = None


def start_engine(model, max_tokens, transfer, environment):
    global llm
    os.environ.update(environment)
    import vllm.config

    llm = vllm.LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        block_size=BLOCK_SIZE,
        max_model_len=max_tokens,
        max_num_batched_tokens=max_tokens,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.1,
        kv_transfer_config=transfer and vllm.config.KVTransferConfig(kv_role="kv_both", **transfer),
    )
    first_token(list(range(BLOCK_SIZE + 1)), keep_own_cache=False)


def first_token(tokens, keep_own_cache):
    """Seconds until the token and until all saves have ended, CPU seconds, the cached tokens and the token."""
    from vllm import SamplingParams

    assert keep_own_cache or llm.reset_prefix_cache()
    core, started_s, cpu_s = llm.llm_engine.engine_core.engine_core, time.perf_counter(), time.process_time()
    (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    token_s = time.perf_counter() - started_s
    while core.scheduler.has_requests():
        core.step()
    saved_s, cpu_s = time.perf_counter() - started_s, time.process_time() - cpu_s
    return token_s, saved_s, cpu_s, result.num_cached_tokens, result.outputs[0].token_ids[0]


def measure(engines, length, num_rounds):
    """Seconds by row and prompt length. The engines take turns, so that the machine's moods reach them alike."""
    samples, chance = defaultdict(list), random.Random(length)

    def run(name, tokens, num_cached):
        *times_s, found, token = engines[name].submit(first_token, tokens, name == "own cache" and num_cached).result()
        assert found == num_cached, f"{name}: {found} cached tokens, not {num_cached}"
        return *times_s, token

    # The example connector knows only whole prompts, and each costs a prefill, so it gets one for all rounds.
    whole = chance.choices(range(10, 1000), k=length + 2)
    for prompt in (whole[2:], whole):
        run("example connector", prompt, 0)
    for number in range(num_rounds):
        tokens, cold = chance.choices(range(10, 1000), k=length + 2), {}
        for name in ("own cache", "kvcluster")[:: 1 if number % 2 else -1]:
            cold[name] = run(name, tokens[:length], 0)
        samples["cold", length].append(cold["own cache"][0])
        samples["miss and save", length].append(cold["kvcluster"][1])
        samples["save after the token", length].append(cold["kvcluster"][1] - cold["kvcluster"][0])
        samples["cold, CPU", length].append(cold["own cache"][2])
        samples["miss and save, CPU", length].append(cold["kvcluster"][2])
        # With two tokens more, all blocks hit and next to nothing is computed, which shows the load most.
        for size in (length, length + 2) * HITS_PER_ROUND:
            num_cached = (size - 1) // BLOCK_SIZE * BLOCK_SIZE
            hits = {name: run(name, tokens[:size], num_cached) for name in cold}
            assert hits["kvcluster"][-1] == hits["own cache"][-1], "kvcluster changed the token"
            hits["example connector"] = run("example connector", whole[-size:], num_cached)
            for name, (token_s, *_) in hits.items():
                samples[name, size].append(token_s)
    return samples


def report(samples, length):
    medians = {row: statistics.median(values) for row, values in samples.items()}
    for (name, size), values in sorted(samples.items(), key=lambda item: item[0][1]):
        spread = f"{min(values) * 1e3:.0f} to {max(values) * 1e3:.0f}, n={len(values)}"
        print(f"{size:6} tokens  {name:21}{medians[name, size] * 1e3:8.0f} ms  ({spread})")
    for size in (length, length + 2):
        print(f"{size:6} tokens  kvcluster / own cache {medians['kvcluster', size] / medians['own cache', size]:.2f}")
    cost = medians["miss and save", length] / medians["cold", length] - 1
    print(f"{length:6} tokens  cost of a miss {cost:+.1%}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048], help=f"multiples of {BLOCK_SIZE}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or any(length <= BLOCK_SIZE or length % BLOCK_SIZE for length in options.tokens):
        parser.error(f"--rounds must be positive, and --tokens multiples of {BLOCK_SIZE} from {2 * BLOCK_SIZE} on")
    import kvcluster

    with ExitStack() as stack:
        cluster = stack.enter_context(kvcluster.start(name=f"bench-vllm-{os.getpid()}", memory_bytes="1GiB"))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        transfers = {
            "own cache": None,
            "kvcluster": {"kv_connector": "KVClusterConnector"},
            "example connector": {
                "kv_connector": "ExampleConnector",
                "kv_connector_extra_config": {"shared_storage_path": folder},
            },
        }
        context, environment = multiprocessing.get_context("spawn"), ENVIRONMENT | cluster.client_env()
        engines = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in transfers}
        max_tokens = max(options.tokens) + BLOCK_SIZE
        starts = [
            engines[n].submit(start_engine, options.model, max_tokens, transfers[n], environment) for n in engines
        ]
        for start in starts:
            start.result()
        for length in options.tokens:
            report(measure(engines, length, options.rounds), length)


if __name__ == "__main__":
    main()
