"""Messages to bytes and back."""

from typing import Any

import msgspec

# A message is known to the decoder by being defined.
from kvcluster._protocol import admin_messages, drain_messages  # noqa: F401
from kvcluster._protocol.messages import Done, Message
from kvcluster._tair import messages  # noqa: F401


def _with_subclasses(base: type[Message]) -> list[type[Message]]:
    return [found for child in base.__subclasses__() for found in (child, *_with_subclasses(child))]


_ANY_MESSAGE: Any = Done
for _message_type in _with_subclasses(Message):
    _ANY_MESSAGE |= _message_type

encoder = msgspec.msgpack.Encoder()
decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(_ANY_MESSAGE)
