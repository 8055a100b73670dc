"""What the process that engines are forked from imports."""

import importlib
import os
import sys
from unittest import mock

from tests.integrations.vllm.engines import ENVIRONMENT

os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
# vLLM's Llava imports this, which needs torchvision. Only a Pixtral tower would use it.
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = mock.Mock(spec=["_num_image_tokens"])
for name in (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.gemma2",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.llava",
    "vllm.model_executor.models.granitemoehybrid",
    "vllm.model_executor.models.qwen3_next",
    "kvcluster.integrations.vllm",
):
    importlib.import_module(name)
