import os
import signal
from pathlib import Path

import pytest

# A run in the background inherits an ignored SIGINT, and would pass that on to the processes that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
# Hugging Face's library fixes its folder when it is first imported, which may be in a test that has moved the caches.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))


def pytest_collection_modifyitems(items):
    """Long files first, so that parallel workers end together."""
    for folders in ({"simulation", "pool", "net"}, {"workloads", "ray", "faults"}):
        items.sort(key=lambda item: folders.isdisjoint(item.nodeid.split("/")))


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_outside(tmp_path_factory):
    """The developer's own cluster and settings must not reach the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KVCLUSTER_") or name == "RAY_ADDRESS"]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def smollm():
    """A real model in float32, and its tokenizer."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True)
        return model.eval(), AutoTokenizer.from_pretrained(name, local_files_only=True)
    except (ImportError, OSError) as error:
        if os.environ.get("REQUIRE_MODEL") == "1":
            raise
        pytest.skip(f"needs transformers, and {name} in the Hugging Face cache: {error}")
