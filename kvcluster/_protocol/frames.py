"""A frame is a message behind its length, as four little-endian bytes."""

import struct

import msgspec

from kvcluster._core.limits import MAX_FRAME_BYTES
from kvcluster._protocol import codec
from kvcluster._protocol.messages import Message

LENGTH = struct.Struct("<I")


class ProtocolError(ConnectionError):
    """The peer sent something that this protocol does not allow."""


def encode_frame(message: Message) -> bytes:
    body = codec.encoder.encode(message)
    return LENGTH.pack(len(body)) + body


def check_length(num_bytes: int) -> int:
    if num_bytes > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {num_bytes} bytes is over the limit of {MAX_FRAME_BYTES}")
    return num_bytes


def decode_body(body: bytes | bytearray | memoryview) -> Message:
    try:
        return codec.decoder.decode(body)
    # A decoder may allocate whatever length a list claims.
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError, MemoryError) as error:
        raise ProtocolError(f"malformed message: {error}") from None


class FrameParser:
    """Cuts a byte stream into messages. It holds only bytes that have arrived, whatever a length claims."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Message]:
        pending = self._pending
        if not pending and len(data) > LENGTH.size and LENGTH.unpack_from(data)[0] == len(data) - LENGTH.size:
            return [decode_body(data[LENGTH.size :])]
        pending += data
        messages = []
        while len(pending) >= LENGTH.size:
            end = LENGTH.size + check_length(LENGTH.unpack_from(pending)[0])
            if len(pending) < end:
                break
            with memoryview(pending) as view, view[LENGTH.size : end] as body:
                messages.append(decode_body(body))
            del pending[:end]
        return messages
