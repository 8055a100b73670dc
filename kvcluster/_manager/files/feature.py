"""The leader's requests about shared files."""

from kvcluster._manager.context import Context
from kvcluster._manager.feature import Feature
from kvcluster._manager.replies import Replies


class SharedFiles(Feature):
    def __init__(self, context: Context, replies: Replies) -> None:
        self._context, self._replies = context, replies
