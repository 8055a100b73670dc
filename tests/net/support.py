import contextlib
import time

from kvcluster._net.connection import SocketNetwork
from kvcluster._net.reactor import SocketReactor
from kvcluster._protocol import handshake


class Answering:
    def __init__(self, answer):
        self._answer = answer

    def on_message(self, channel, message):
        channel.send(self._answer(message))

    def on_group_message(self, channel, claim, message):
        channel.close()

    def on_close(self, channel, was_refused):
        pass

    def on_tick(self):
        pass

    def work(self):
        return False


@contextlib.contextmanager
def serving(answer, **options):
    """The address of a server with the secret `secret`, which replies with `answer(request)`."""
    reactor = SocketReactor("127.0.0.1", "secret", **options)
    reactor.start(Answering(answer))
    try:
        yield reactor.address
    finally:
        reactor.stop()


def soon():
    return time.monotonic() + 20


def dial(address, secret="secret"):
    return contextlib.closing(SocketNetwork().connect(address, secret, soon()))


def ask(connection, request):
    connection.send(request, soon())
    return connection.receive(soon())


def shake_hands(sock, secret):
    sock.sendall(hello := handshake.new_hello(secret))
    sock.sendall(handshake.proof_for(hello, sock.recv(4096), secret))


def read_to_end(sock):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := sock.recv(1 << 16):
            data += chunk
    return data
