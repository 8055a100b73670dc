"""The first bytes of a connection: both ends agree on a version and prove that they know the secret.

    client: magic, oldest and newest version, nonce, claim
    server: magic, verdict, version, nonce, proof
    client: proof

All three have fixed sizes, so nothing is parsed or allocated for a peer without the secret. The secret is not sent.
The claim says which secret is meant: the admin's, which alone servers use among themselves, or a group's.
"""

import hmac
import os
import struct

from kvcluster._core.group_secrets import CLAIM_BYTES, key_for, read_secret
from kvcluster._protocol.frames import ProtocolError
from kvcluster._protocol.messages import PROTOCOL_VERSIONS

_MAGIC = b"kvcl"
HELLO = struct.Struct(f"<4sHH16s{CLAIM_BYTES}s")
CHALLENGE = struct.Struct("<4sHH16s32s")
PROOF_BYTES = 32
TIMEOUT_S = 10.0

_WELCOME, _NO_COMMON_VERSION, _TOO_MANY_CONNECTIONS = range(3)
BUSY = CHALLENGE.pack(_MAGIC, _TOO_MANY_CONNECTIONS, 0, b"", b"")


class HandshakeRefused(ProtocolError):
    """The peer is there, but waiting will not make it serve us."""


def new_hello(secret: str) -> bytes:
    return HELLO.pack(_MAGIC, min(PROTOCOL_VERSIONS), max(PROTOCOL_VERSIONS), os.urandom(16), read_secret(secret).claim)


def claim_in(hello: bytes) -> bytes:
    return hello[-CLAIM_BYTES:]


def challenge_for(hello: bytes, admin_secret: str) -> tuple[bytes, bytes | None]:
    """The server's reply, and the proof to expect, or None if the reply is a refusal."""
    magic, oldest, newest, _, claim = HELLO.unpack(hello)
    if magic != _MAGIC:
        raise ProtocolError("the peer is not a kvcluster client")
    common = [version for version in PROTOCOL_VERSIONS if oldest <= version <= newest]
    if not common:
        return CHALLENGE.pack(_MAGIC, _NO_COMMON_VERSION, max(PROTOCOL_VERSIONS), b"", b""), None
    version, nonce, key = max(common), os.urandom(16), key_for(admin_secret, claim)
    reply = CHALLENGE.pack(_MAGIC, _WELCOME, version, nonce, _proof(key, b"server", hello, version, nonce))
    return reply, _proof(key, b"client", hello, version, nonce)


def proof_for(hello: bytes, challenge: bytes, secret: str) -> bytes:
    """The client's reply."""
    magic, verdict, version, nonce, proof = CHALLENGE.unpack(challenge)
    if magic != _MAGIC:
        raise HandshakeRefused("the peer is not a kvcluster server")
    if verdict == _TOO_MANY_CONNECTIONS:
        raise HandshakeRefused("the server is at its limit of connections")
    if verdict != _WELCOME or version not in PROTOCOL_VERSIONS:
        raise HandshakeRefused(f"the server speaks protocol version {version}, and this client {PROTOCOL_VERSIONS}")
    key = read_secret(secret).key
    if not hmac.compare_digest(proof, _proof(key, b"server", hello, version, nonce)):
        raise HandshakeRefused("wrong secret: it is not this cluster's, which `kvcluster env` prints")
    return _proof(key, b"client", hello, version, nonce)


def _proof(key: bytes, role: bytes, hello: bytes, version: int, nonce: bytes) -> bytes:
    return hmac.digest(key, role + hello + version.to_bytes(2, "little") + nonce, "sha256")
