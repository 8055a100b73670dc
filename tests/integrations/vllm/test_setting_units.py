import pytest

from kvcluster.integrations._vllm.settings import read_settings


def test_times_take_units():
    settings = read_settings({"lookup_timeout_s": "250ms", "transfer_timeout_s": "1m"})
    assert (settings.lookup_timeout_s, settings.transfer_timeout_s) == (0.25, 60)


@pytest.mark.parametrize("given", [{"lookup_timeout_s": True}, {"transfer_timeout_s": "1h"}, {"staging_bytes": 384}])
def test_a_value_that_cannot_be_meant_is_refused(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        read_settings(given)
