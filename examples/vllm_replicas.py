"""Two vLLM engines, one after the other, share a prompt through kvcluster.

    python examples/vllm_replicas.py [MODEL]

It needs vLLM. On a CPU, run it with the Python of `scripts/test-vllm install`.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

# The same JSON goes behind `vllm serve --kv-transfer-config`.
TRANSFER_CONFIG = {"kv_connector": "KVClusterConnector", "kv_role": "kv_both"}
PROMPT = "".join(f"Room {n} of the museum shows {n * 7} old maps. " for n in range(1, 36)) + "Room 3 of the museum"


def replica(model: str, environment: dict[str, str]) -> str:
    os.environ.update(environment)
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig
    from vllm.platforms import current_platform

    options = {"max_model_len": 1024, "enforce_eager": True, "kv_cache_memory_bytes": 256 << 20}
    if current_platform.is_cpu():
        options |= {"dtype": "float32", "gpu_memory_utilization": 0.1}
    llm = LLM(model, kv_transfer_config=KVTransferConfig(**TRANSFER_CONFIG), **options)
    started_s = time.perf_counter()
    (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return (
        f"{result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens cached, "
        f"{time.perf_counter() - started_s:.2f} s: {result.outputs[0].text!r}"
    )


def main() -> None:
    import kvcluster

    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with kvcluster.start(name="example", memory_bytes="256MiB") as cluster:
        # One process for each engine keeps the example quick to start.
        environment = cluster.client_env() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
        for name in ("first", "second"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{name} engine: {process.submit(replica, model, environment).result()}", flush=True)


if __name__ == "__main__":
    main()
