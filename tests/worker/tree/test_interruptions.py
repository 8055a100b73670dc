"""Ctrl-C at each line of the tree's bookkeeping."""

import contextlib
import itertools
import sys
from unittest import mock

import pytest

from kvcluster import KVClusterError
from kvcluster.worker import PrefixTree
from kvcluster.worker._tree import core, orders, tiers
from tests.worker.tree.engine import SHAPE, serve, tokens_of

FILES = {module.__file__ for module in (core, orders, tiers)}


def is_interrupted(call, line_number):
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in FILES:
            return None
        if event == "line" and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def test_afterwards_a_tree_gives_the_right_bytes_or_refuses():
    for line_number in itertools.count():
        with PrefixTree(SHAPE, 4) as tree:
            serve(tree, tokens_of("ABC"))
            if not is_interrupted(lambda: serve(tree, tokens_of("AXY")), line_number):
                break
            for letters in ("AXY", "PQR", "AXY", "ABC", "PQR"):
                with contextlib.suppress(KVClusterError):
                    serve(tree, tokens_of(letters))
    assert line_number > 100


def test_the_interruption_itself_comes_out_of_a_wait_for_room():
    with PrefixTree(SHAPE, 4) as tree, tree.acquire(tokens_of("A"), num_decode_tokens=0) as request:

        def tear(*_):
            tree._mover.core.is_torn = True
            raise KeyboardInterrupt

        with mock.patch.object(tree._mover, "wait_until_ready", tear), pytest.raises(KeyboardInterrupt):
            request.extend(tokens_of("B"))
