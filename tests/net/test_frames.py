from types import SimpleNamespace

import pytest

from kvcluster._metrics import tally
from kvcluster._protocol import codec, frames


def test_a_decoder_that_allocates_what_a_length_claims_ends_no_process(monkeypatch):
    def decode(_):
        raise MemoryError

    monkeypatch.setattr(codec, "decoder", SimpleNamespace(decode=decode))
    monkeypatch.setattr(tally, "decode_changes", decode)
    with pytest.raises(frames.ProtocolError, match="malformed"):
        frames.decode_body(b"\xdd\xff\xff\xff\xff")
    assert tally.only_of_clients(b"\xdd\xff\xff\xff\xff") == b""
