"""What the process that engines are forked from imports."""

import importlib
import os

from tests.integrations.vllm.engines import ENVIRONMENT

os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
for name in (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.gemma2",
    "vllm.model_executor.models.deepseek_v2",
    "kvcluster.integrations.vllm",
):
    importlib.import_module(name)
