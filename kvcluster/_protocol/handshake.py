"""The first bytes of a connection: both ends check the protocol's version and prove that they know the secret.

    client: magic, oldest and newest version, nonce, claim
    server: magic, verdict, version, nonce, proof
    client: proof

All three have fixed sizes, so nothing is parsed or allocated for a peer without the secret. The secret is not sent.
The claim says which secret the client has: a group's, or the admin secret, which servers also use among themselves.

Each release speaks one version. This layout stays the same in all, so that either side can name a mismatch.
"""

import hmac
import os
import struct

from kvcluster._core.group_secrets import CLAIM_BYTES, key_for, read_secret
from kvcluster._protocol.frames import ProtocolError
from kvcluster._protocol.messages import PROTOCOL_VERSION

_MAGIC = b"kvcl"
HELLO = struct.Struct(f"<4sHH16s{CLAIM_BYTES}s")
CHALLENGE = struct.Struct("<4sHH16s32s")
PROOF_BYTES = 32
TIMEOUT_S = 10.0

_WELCOME, _WRONG_VERSION, _TOO_MANY_CONNECTIONS = range(3)
BUSY = CHALLENGE.pack(_MAGIC, _TOO_MANY_CONNECTIONS, 0, b"", b"")


class HandshakeRefused(ProtocolError):
    """The peer is there, but waiting will not make it serve us."""


def new_hello(secret: str) -> bytes:
    return HELLO.pack(_MAGIC, PROTOCOL_VERSION, PROTOCOL_VERSION, os.urandom(16), read_secret(secret).claim)


def claim_in(hello: bytes) -> bytes:
    return hello[-CLAIM_BYTES:]


def challenge_for(hello: bytes, admin_secret: str) -> tuple[bytes, bytes | None]:
    """The server's reply, and the proof to expect, or None if the reply is a refusal."""
    magic, oldest, newest, _, claim = HELLO.unpack(hello)
    if magic != _MAGIC:
        raise ProtocolError("the peer is not a kvcluster client")
    if not oldest <= PROTOCOL_VERSION <= newest:
        return CHALLENGE.pack(_MAGIC, _WRONG_VERSION, PROTOCOL_VERSION, b"", b""), None
    nonce, key = os.urandom(16), key_for(admin_secret, claim)
    reply = CHALLENGE.pack(_MAGIC, _WELCOME, PROTOCOL_VERSION, nonce, _proof(key, b"server", hello, nonce))
    return reply, _proof(key, b"client", hello, nonce)


def proof_for(hello: bytes, challenge: bytes, secret: str) -> bytes:
    """The client's reply."""
    magic, verdict, version, nonce, proof = CHALLENGE.unpack(challenge)
    if magic != _MAGIC:
        raise HandshakeRefused("the peer is not a kvcluster server")
    if verdict == _TOO_MANY_CONNECTIONS:
        raise HandshakeRefused("the server is at its limit of connections")
    if verdict != _WELCOME or version != PROTOCOL_VERSION:
        raise HandshakeRefused(
            f"the server speaks protocol version {version}, and this client {PROTOCOL_VERSION}: "
            "install the same release of kvcluster on both"
        )
    key = read_secret(secret).key
    if not hmac.compare_digest(proof, _proof(key, b"server", hello, nonce)):
        raise HandshakeRefused("wrong secret: it is not this cluster's, which `kvcluster env` prints")
    return _proof(key, b"client", hello, nonce)


def _proof(key: bytes, role: bytes, hello: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key, role + hello + PROTOCOL_VERSION.to_bytes(2, "little") + nonce, "sha256")
