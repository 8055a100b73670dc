"""kvcluster's messages in vLLM's log, which shows those of vLLM's own loggers only."""

import copy
import logging

_LOGGER = logging.getLogger("kvcluster")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A program that handles these messages itself would get them twice.
        if len(_LOGGER.handlers) > 1 or (_LOGGER.propagate and logging.root.handlers):
            return
        labelled = copy.copy(record)
        labelled.name, labelled.msg, labelled.args = "vllm.kvcluster", f"kvcluster: {record.getMessage()}", None
        logging.getLogger(labelled.name).handle(labelled)


def forward_logs() -> None:
    if not any(isinstance(handler, _Forwarder) for handler in _LOGGER.handlers):
        _LOGGER.addHandler(_Forwarder())
