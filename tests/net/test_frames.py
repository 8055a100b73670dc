import random
from types import SimpleNamespace

import pytest

from kvcluster._metrics import tally
from kvcluster._protocol import codec, frames
from kvcluster._protocol.messages import Change


def test_a_decoder_that_allocates_what_a_length_claims_ends_no_process(monkeypatch):
    def decode(_):
        raise MemoryError

    monkeypatch.setattr(codec, "decoder", SimpleNamespace(decode=decode))
    monkeypatch.setattr(tally, "decode_changes", decode)
    with pytest.raises(frames.ProtocolError, match="malformed"):
        frames.decode_body(b"\xdd\xff\xff\xff\xff")
    assert tally.only_of_clients(b"\xdd\xff\xff\xff\xff") == b""


@pytest.mark.parametrize("sizes", [(0, 0), (1 << 20, 3), (3, 1 << 20), (1 << 20, 2 << 20)])
def test_large_fields_are_framed_without_a_copy(sizes):
    freed, granted = (bytearray(random.Random(size).randbytes(size)) for size in sizes)
    pieces = frames.encode_pieces(message := Change(epoch=7, freed=freed, granted=granted))
    assert frames.FrameParser().take(b"".join(pieces)) == message
    assert sum(len(piece) for piece in pieces if type(piece) is bytes) < 100
