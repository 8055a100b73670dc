"""Many removals as one table, since one pass over a directory for each would delay the leader's heartbeats."""

from collections.abc import Sequence

import numpy as np

from kvcluster._core.kernels import kernel, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._manager.consensus.state import Removal

_RULE = np.dtype([("uid", "i8"), ("before_generation", "i8"), ("begin_us", "i8"), ("end_us", "i8")])


class RemovalTable:
    """The table is built again only when the removals differ in more than their pools."""

    def __init__(self) -> None:
        self._contents: list[tuple[int, int, int, int, bytes | None]] | None = None

    def selects(self, removals: Sequence[Removal], applies: Sequence[bool], entries: Records) -> BoolArray:
        """Which entries any of the removals that apply has removed."""
        contents = [(each.uid, each.before_generation, each.begin_us, each.end_us, each.keys) for each in removals]
        if contents != self._contents:
            self._rules = np.array([each[:4] for each in contents], _RULE)
            self._by_key = _in_order([np.frombuffer(each.keys or b"", "<i8") for each in removals])
            self._by_uid = _in_order([np.array([each.uid] * (each.keys is None), np.int64) for each in removals])
        # This is kept even if it is equal, since comparing the same objects next time is faster.
        self._contents = contents
        return _selects(entries, self._rules, np.array(applies, np.bool_), *self._by_key, *self._by_uid)


def _in_order(values_by_rule: list[Int64Array]) -> tuple[Int64Array, Int32Array]:
    """All values, sorted, and the rule of each."""
    values = np.concatenate([np.empty(0, np.int64), *values_by_rule])
    rules = np.repeat(np.arange(len(values_by_rule), dtype=np.int32), [len(each) for each in values_by_rule])
    order = values.argsort()
    return values[order], rules[order]


@subroutine
def _is_selected(
    entry: np.record, value: int, values: Int64Array, rule_numbers: Int32Array, rules: Records, applies: BoolArray
) -> bool:
    place = np.searchsorted(values, value)
    while place < len(values) and values[place] == value:
        rule = rules[rule_numbers[place]]
        is_older = rule.uid == entry["instance_uid"] and entry["generation"] < rule.before_generation
        if is_older and rule.begin_us <= entry["created_us"] < rule.end_us and applies[rule_numbers[place]]:
            return True
        place += 1
    return False


@kernel
def _selects(
    entries: Records,
    rules: Records,
    applies: BoolArray,
    keys: Int64Array,
    rule_of_key: Int32Array,
    uids: Int64Array,
    rule_of_uid: Int32Array,
) -> BoolArray:
    chosen = np.empty(len(entries), np.bool_)
    for index in range(len(entries)):
        entry = entries[index]
        by_key = _is_selected(entry, entry.key, keys, rule_of_key, rules, applies)
        chosen[index] = by_key or _is_selected(entry, entry.instance_uid, uids, rule_of_uid, rules, applies)
    return chosen
