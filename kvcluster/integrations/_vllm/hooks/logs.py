"""kvcluster's messages in vLLM's log, which shows those of vLLM's own loggers only."""

import copy
import logging

_LOGGER = logging.getLogger("kvcluster")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A program that handles these messages itself would get them twice.
        if len(_LOGGER.handlers) > 1 or (_LOGGER.propagate and logging.root.handlers):
            return
        target, labelled = logging.getLogger("vllm.kvcluster"), copy.copy(record)
        # Until vLLM has set its logging up, Python prints the bare message.
        label = "kvcluster" if target.hasHandlers() else f"{record.levelname} kvcluster"
        labelled.name, labelled.msg, labelled.args = target.name, f"{label}: {record.getMessage()}", None
        target.handle(labelled)


def forward_logs() -> None:
    if not any(isinstance(handler, _Forwarder) for handler in _LOGGER.handlers):
        _LOGGER.addHandler(_Forwarder())
