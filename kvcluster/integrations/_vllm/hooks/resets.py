"""vLLM clears its own cache only if no page is held, and tells a connector only afterwards."""

from collections.abc import Callable
from typing import Any


def call_before_reset(manager: Any, let_go: Callable[[], None]) -> None:
    """`manager` is the `KVCacheManager`."""
    reset = manager.reset_prefix_cache

    def let_go_and_reset(*arguments: Any, **options: Any) -> Any:
        let_go()
        return reset(*arguments, **options)

    manager.reset_prefix_cache = let_go_and_reset
