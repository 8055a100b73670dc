"""Ray's GCS key-value store, with every call bounded in time."""

from typing import Any

from kvcluster._core.errors import KVClusterError

_TIMEOUT_S = 2.0
_ROOT_NAMESPACE = "kvcluster"


class Gcs:
    """A `Store` over one namespace of the GCS. Safe to share between threads; calls release the GIL."""

    def __init__(self, client: Any, namespace: str = _ROOT_NAMESPACE, timeout_s: float = _TIMEOUT_S) -> None:
        self._client = client
        self._namespace = namespace.encode()
        self._timeout_s = timeout_s

    @classmethod
    def of_this_process(cls, timeout_s: float = _TIMEOUT_S) -> "Gcs":
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        client = internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
        if client is None:
            raise KVClusterError("this process is not on a Ray node; Ray Client (ray://) is not supported")
        return cls(client, timeout_s=timeout_s)

    @classmethod
    def at(cls, address: str) -> "Gcs":
        """For a process that is not connected to Ray."""
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        try:
            _check_token()
            return cls(GcsClient(address=address))
        except Exception as error:  # Ray raises several unrelated types, which vary by release.
            raise OSError(f"cannot reach the Ray at {address}: {_one_line(error)}") from error

    def of_run(self, run_id: str) -> "Gcs":
        return Gcs(self._client, f"{_ROOT_NAMESPACE}-{run_id}", self._timeout_s)

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._call("get", key)
        return value

    def put(self, key: str, value: bytes) -> None:
        self._call("put", key, value, True)

    def put_if_absent(self, key: str, value: bytes) -> bool:
        return bool(self._call("put", key, value, False))

    def delete(self, key: str) -> None:
        self._call("del", key, False)

    def keys(self, prefix: str) -> list[str]:
        return sorted(key.decode() for key in self._call("keys", prefix))

    def items(self, prefix: str) -> dict[str, bytes]:
        """The values of the keys that begin with `prefix`, by the rest of the key."""
        values = {key.removeprefix(prefix): self.get(key) for key in self.keys(prefix)}
        return {key: value for key, value in values.items() if value is not None}

    def clear(self) -> None:
        self._call("del", "", True)

    def _call(self, operation: str, key: str, *arguments: Any) -> Any:
        method = getattr(self._client, f"internal_kv_{operation}")
        try:
            return method(key.encode(), *arguments, namespace=self._namespace, timeout=self._timeout_s)
        except Exception as error:  # Ray raises several unrelated types, which vary by release.
            raise OSError(f"Ray's GCS did not answer: {_one_line(error)}") from error


def _check_token() -> None:
    """Raise if Ray wants a token and this process has none. Its client would end the process, perhaps an engine."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled(create_token_if_missing=False)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
