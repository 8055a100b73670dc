"""Replies that take a while, and replies to repeated calls."""

from collections import OrderedDict
from collections.abc import Hashable

from kvcluster._core.errors import KVClusterError
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m

_MAX_REMEMBERED = 1 << 14
_MAX_PENDING = 4096


class Replies:
    """A client that repeats a call, under the same key, gets the first one's reply instead of a second effect."""

    def __init__(self, tasks: Tasks, epoch: int) -> None:
        self._tasks, self._epoch = tasks, epoch
        self._sent: OrderedDict[Hashable, m.Message] = OrderedDict()
        # The connection that asked most recently, by key.
        self._pending: dict[Hashable, Channel] = {}

    def waiting_channels(self) -> list[Channel]:
        return list(self._pending.values())

    def is_repeat(self, key: Hashable, channel: Channel) -> bool:
        """Whether this call has been seen before. If so, its reply is sent now, or once it is ready."""
        if key in self._sent:
            channel.send(self._sent[key])
        elif key in self._pending:
            self._pending[key] = channel
        else:
            return False
        return True

    def check_room(self) -> None:
        if len(self._pending) >= _MAX_PENDING:
            raise KVClusterError(f"the leader is at its limit of {_MAX_PENDING} calls in progress")

    def send(self, key: Hashable | None, channel: Channel, reply: m.Message) -> None:
        """Send a reply under this term's epoch, and remember it if it has a key."""
        reply.epoch = self._epoch
        channel.send(reply)
        if key is not None:
            self.remember(key, reply)

    def remember(self, key: Hashable, reply: m.Message) -> None:
        reply.epoch = self._epoch
        self._sent[key] = reply
        if len(self._sent) > _MAX_REMEMBERED:
            self._sent.popitem(last=False)

    def send_after(self, key: Hashable | None, channel: Channel, task: Task[m.Message | None]) -> None:
        """Run the task, and reply with its result, its error, or `Done`. Without a key, a repeat runs it again."""
        if key is None or not self.is_repeat(key, channel):
            self.check_room()
            self._tasks.start(self._run(key, channel, task))

    def _run(self, key: Hashable | None, channel: Channel, task: Task[m.Message | None]) -> Task[None]:
        pending_key = object() if key is None else key
        self._pending[pending_key] = channel
        try:
            reply = (yield from task) or m.Done()
        except KVClusterError as error:
            reply = m.Failure(code=error.code, text=str(error))
        self.send(key, self._pending.pop(pending_key), reply)
