import os
import signal

import pytest

# A run in the background inherits an ignored SIGINT, and would pass that on to the processes that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_outside():
    """The developer's own cluster and settings must not reach the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KVCLUSTER_") or name == "RAY_ADDRESS"]:
            patch.delenv(name)
        yield
