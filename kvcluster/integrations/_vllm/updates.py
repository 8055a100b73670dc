"""What tells weights that were updated in a running engine from those that it started with."""

import logging
import secrets
from pathlib import Path

from kvcluster._contract.text import read_text_file

_log = logging.getLogger("kvcluster")


class WeightUpdates:
    def __init__(self, version_file: str | None) -> None:
        self._version_file = version_file
        self._current: str | None = ""

    @property
    def current(self) -> str:
        """Empty for the first weights. It is read on first use, since vLLM resets before an update as well as after."""
        if self._current is None:
            self._current = self._read()
        return self._current

    def reset(self, is_clean: bool) -> None:
        """Unless `is_clean`, vLLM has kept blocks of the old weights, and will build on them."""
        self._current = None if is_clean else _private("vLLM could not clear its own cache")

    def _read(self) -> str:
        if self._version_file is None:
            return _private("weights_version_file is not set")
        try:
            version = read_text_file(Path(self._version_file)).strip()
        except ValueError as error:
            return _private(str(error))
        return f"version {version}" if version else _private(f"{self._version_file} is empty")


def _private(reason: str) -> str:
    _log.warning("the weights may have changed and %s, so this engine now shares no blocks with others", reason)
    return f"private {secrets.token_hex(16)}"
