"""Moving a pool's blocks to the other pools."""

from kvcluster._manager.context import Context
from kvcluster._manager.feature import Feature


class Drains(Feature):
    def __init__(self, context: Context) -> None:
        self._context = context
