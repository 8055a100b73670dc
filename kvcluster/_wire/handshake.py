"""The first bytes of a connection: both ends agree on a version and prove that they know the secret.

    client: magic, oldest and newest version, nonce
    server: magic, verdict, version, nonce, proof
    client: proof

All three have fixed sizes, so nothing is parsed or allocated for a peer without the secret. The secret is not sent.
"""

import hmac
import os
import struct

from kvcluster._wire.frames import ProtocolError
from kvcluster._wire.messages import PROTOCOL_VERSIONS

_MAGIC = b"kvcl"
HELLO = struct.Struct("<4sHH16s")
CHALLENGE = struct.Struct("<4sHH16s32s")
PROOF_BYTES = 32
TIMEOUT_S = 10.0

_WELCOME, _NO_COMMON_VERSION, _TOO_MANY_CONNECTIONS = range(3)
BUSY = CHALLENGE.pack(_MAGIC, _TOO_MANY_CONNECTIONS, 0, b"", b"")


class HandshakeRefused(ProtocolError):
    """The peer is there, but waiting will not make it serve us."""


def new_hello() -> bytes:
    return HELLO.pack(_MAGIC, min(PROTOCOL_VERSIONS), max(PROTOCOL_VERSIONS), os.urandom(16))


def challenge_for(hello: bytes, secret: str) -> tuple[bytes, bytes | None]:
    """The server's reply, and the proof to expect, or None if the reply is a refusal."""
    magic, oldest, newest, _ = HELLO.unpack(hello)
    if magic != _MAGIC:
        raise ProtocolError("the peer is not a kvcluster client")
    common = [version for version in PROTOCOL_VERSIONS if oldest <= version <= newest]
    if not common:
        return CHALLENGE.pack(_MAGIC, _NO_COMMON_VERSION, max(PROTOCOL_VERSIONS), b"", b""), None
    version, nonce = max(common), os.urandom(16)
    reply = CHALLENGE.pack(_MAGIC, _WELCOME, version, nonce, _proof(secret, b"server", hello, version, nonce))
    return reply, _proof(secret, b"client", hello, version, nonce)


def proof_for(hello: bytes, challenge: bytes, secret: str) -> bytes:
    """The client's reply."""
    magic, verdict, version, nonce, proof = CHALLENGE.unpack(challenge)
    if magic != _MAGIC:
        raise HandshakeRefused("the peer is not a kvcluster server")
    if verdict == _TOO_MANY_CONNECTIONS:
        raise HandshakeRefused("the server is at its limit of connections")
    if verdict != _WELCOME or version not in PROTOCOL_VERSIONS:
        raise HandshakeRefused(f"the server speaks protocol version {version}, and this client {PROTOCOL_VERSIONS}")
    if not hmac.compare_digest(proof, _proof(secret, b"server", hello, version, nonce)):
        raise HandshakeRefused("wrong secret: it is not this cluster's, which `kvcluster env` prints")
    return _proof(secret, b"client", hello, version, nonce)


def _proof(secret: str, role: bytes, hello: bytes, version: int, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + hello + version.to_bytes(2, "little") + nonce, "sha256")
