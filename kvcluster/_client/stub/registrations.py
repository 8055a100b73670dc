"""Requests that name an instance by its id, for callers that have many: a `Stub`, and the gateway."""

from collections.abc import Callable, Collection
from typing import TypeVar

from kvcluster._client.connection.session import Session
from kvcluster._client.instances import check_text
from kvcluster._core import limits
from kvcluster._core.definition import InstanceDefinition, check_definition
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.keys import as_int64, block_keys, check_num_keys
from kvcluster._core.types import Int64Array, Integers
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob

_Reply = TypeVar("_Reply", bound=m.Message)


class Registrations:
    """Remembers each instance's registration, and fetches it again when the leader says that it is out of date."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[str, m.Registration] = {}

    def ask(
        self,
        trace_id: str,
        instance_id: str,
        keys: Integers | None,
        tokens: Integers | None,
        request: m.KeysRequest,
        reply_type: type[_Reply],
        deadline_s: float,
        spec_names: Collection[str] | None = None,
        wrap: Callable[..., m.Message] | None = None,
    ) -> tuple[m.Registration, Int64Array, _Reply]:
        """Fill in a request's instance and keys, and send it. Tokens are hashed here, and never leave the process.

        `spec_names` makes a `Query` locate those specs, or all if it is empty. `wrap` puts the request into another.
        """
        remembered = self._known.get(instance_id)
        instance = remembered or self.describe(instance_id, deadline_s)
        all_keys = as_int64(keys, "keys")
        if tokens is not None:
            all_tokens = as_int64(tokens, "tokens")
            request.num_tokens = len(all_tokens)
            if not len(all_keys):
                check_num_keys(len(all_tokens) // instance.definition.block_size)
                all_keys = block_keys(all_tokens, instance.definition.block_size, instance.key_hash)
        check_num_keys(len(all_keys))
        request.uid, request.keys = instance.uid, blob(all_keys)
        if type(trace_id) is not str or trace_id:
            request.trace_id = _trace_label(trace_id)
        if spec_names is not None:
            assert isinstance(request, m.Query)
            specs = enumerate(instance.definition.specs)
            request.specs = [spec for spec, (name, _) in specs if not spec_names or name in spec_names]
        message = request if wrap is None else wrap(request=request)
        try:
            return instance, all_keys, self._session.call(message, reply_type, deadline_s)
        except KVClusterError as error:
            is_gone = error.code is ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST
            if not is_gone or remembered is None or self.describe(instance_id, deadline_s).uid == instance.uid:
                raise
        # The instance has been removed and registered again, so the request is repeated with its new uid.
        if isinstance(request, m.Remove):
            request.call_id = self._session.new_call_id()
        return self.ask(trace_id, instance_id, keys, tokens, request, reply_type, deadline_s, spec_names, wrap)

    def register(self, definition: InstanceDefinition, deadline_s: float) -> m.Registration:
        check_definition(definition)
        instance = self._session.call(m.Register(definition=definition), m.Registration, deadline_s)
        # Later calls name only the id, so it must be the one that the leader uses. Another group may have that id.
        if instance.definition.instance_id != definition.instance_id:
            raise KVClusterError(
                f"group {definition.group!r} has registered {definition.instance_id!r} with its own secret; "
                f"with the admin secret, use the id {instance.definition.instance_id!r}",
                ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY,
            )
        self._known[definition.instance_id] = instance
        return instance

    def describe(self, instance_id: str, deadline_s: float) -> m.Registration:
        self._known.pop(instance_id, None)
        if len(self._known) > limits.MAX_INSTANCES:
            self._known.clear()  # Some of them have been removed.
        request = m.Describe(instance_id=check_text(instance_id, "instance_id"))
        instance = self._known[instance_id] = self._session.call(request, m.Registration, deadline_s)
        return instance


def finish_request(
    trace_id: str, instance_id: str, write_id: str, mask: int | bytes | None, call_id: int
) -> m.FinishWrite:
    # An absent mask is as invalid as a negative offset, and the leader says so once it has found the write.
    label, success = _trace_label(trace_id), -1 if mask is None else mask
    return m.FinishWrite(trace_id=label, instance_id=instance_id, write_id=write_id, success=success, call_id=call_id)


def _trace_label(trace_id: object) -> str:
    label = str(trace_id)[: limits.MAX_TRACE_ID_CHARS]
    return label if label.isascii() else label.encode(errors="replace").decode()
