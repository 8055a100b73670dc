"""A frame is a message behind its length, as four little-endian bytes."""

import functools
import struct

import msgspec

from kvcluster._core.limits import MAX_FRAME_BYTES
from kvcluster._protocol import codec
from kvcluster._protocol.messages import Blob, Message

LENGTH = struct.Struct("<I")
# From this size on, a message's bytes are sent from where they lie.
_LARGE_BYTES = 256 << 10
# How MessagePack begins an array, and bytes.
_ARRAY_HEAD, _ARRAY = struct.Struct(">BH"), 0xDC
_BYTES_HEAD, _BYTES = struct.Struct(">BI"), 0xC6


class ProtocolError(ConnectionError):
    """The peer sent something that this protocol does not allow."""


def encode_frame(message: Message) -> bytes:
    body = codec.encoder.encode(message)
    return LENGTH.pack(len(body)) + body


def encode_pieces(message: Message) -> list[bytes | memoryview]:
    """A frame in pieces, among which the message's large fields are not copied. Copying 16 MiB takes 10 ms."""
    for name in _fields_of_bytes(type(message)):
        if len(getattr(message, name)) >= _LARGE_BYTES:
            return _encode_large(message)
    return [encode_frame(message)]


def _encode_large(message: Message) -> list[bytes | memoryview]:
    encode, names = codec.encoder.encode, message.__struct_fields__
    head = _ARRAY_HEAD.pack(_ARRAY, 1 + len(names)) + encode(message.__struct_config__.tag)
    pieces: list[bytes | memoryview] = []
    for name in names:
        value = getattr(message, name)
        if name in _fields_of_bytes(type(message)) and len(value) >= _LARGE_BYTES:
            pieces += head + _BYTES_HEAD.pack(_BYTES, len(value)), memoryview(value)
            head = b""
        else:
            head += encode(value)
    pieces += [head] if head else []
    pieces[0] = LENGTH.pack(sum(map(len, pieces))) + pieces[0]
    return pieces


@functools.cache
def _fields_of_bytes(kind: type[Message]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.type in (bytes, Blob)]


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
        self.pending = bytearray()

    def take(self, data: bytes | memoryview = b"") -> Message | None:
        """Add bytes to the stream, and return its next message if that is whole."""
        pending = self.pending
        if not pending and len(data) > LENGTH.size and LENGTH.unpack_from(data)[0] == len(data) - LENGTH.size:
            return decode_body(data[LENGTH.size :])
        pending += data
        if len(pending) < LENGTH.size:
            return None
        end = LENGTH.size + check_length(LENGTH.unpack_from(pending)[0])
        if len(pending) < end:
            return None
        with memoryview(pending) as view, view[LENGTH.size : end] as body:
            message = decode_body(body)
        del pending[:end]
        return message
