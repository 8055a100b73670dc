"""Which file each of a storage's parts is in, and when a file has lost its last part. It does no I/O."""

import numpy as np

from kvcluster._core.kernels import reserve
from kvcluster._core.records import FREE, GRANTED, STORED
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._tair.messages import PLACE
from kvcluster._tair.storage.records import ABANDONED, DOOMED, FILE_PART


class Ledger:
    """Parts are kept by the slot that the index gave them."""

    def __init__(self, storage_number: int, found: Records, max_new_parts: int) -> None:
        """The parts that were `found` in the manifest take the first slots."""
        size = len(found) + max_new_parts
        self._storage_number = storage_number
        self.parts, self.places = reserve(size, FILE_PART), reserve(size, PLACE)
        self.num_slots = self.num_parts = 0
        self._states = self.parts["entry"]["state"]
        self._file_of_slot, self._num_parts_of_file = reserve(size, np.int32), reserve(size, np.int32)
        # The numbers of deleted files, as a stack.
        self._free_files, self._num_free_files, self._num_files = reserve(size, np.int32), 0, 0
        found["entry"]["slot"] = np.arange(len(found))
        self._insert(found)

    def add(self, entries: Records, keys_per_file: int) -> Records:
        """Put one write's parts into new files, each with consecutive blocks of one spec."""
        by_spec = entries["spec"].argsort(kind="stable")
        specs, indices = entries["spec"][by_spec], np.arange(len(entries))
        blkids = (indices - specs.searchsorted(specs)) % keys_per_file
        firsts = by_spec[indices - blkids]
        parts = np.zeros(len(entries), FILE_PART)
        parts["entry"], parts["entry"]["state"] = entries, GRANTED
        parts["blkid"][by_spec], parts["file_key"][by_spec] = blkids, entries["key"][firsts]
        # A generation is never used again, and the uid covers a cluster that has lost count.
        parts["file_tag"][by_spec] = entries["generation"][firsts] ^ entries["instance_uid"][firsts]
        self._insert(parts)
        return parts

    def has(self, rows: Records) -> BoolArray:
        slots = rows["slot"]
        is_listed: BoolArray = self.parts["entry"]["generation"][slots] == rows["generation"]
        is_listed &= self._states[slots] != FREE
        return is_listed

    def store(self, slots: Int32Array) -> Records:
        self._states[slots] = STORED
        return self.parts.take(slots)

    def release(self, slots: Int32Array) -> Records:
        """Returns the parts as FREE, but as DOOMED or ABANDONED one for each file that is now empty."""
        parts, files = self.parts.take(slots), self._file_of_slot[slots]
        distinct, firsts, counts = np.unique(files, return_index=True, return_counts=True)
        self._num_parts_of_file[distinct] -= counts
        is_empty = self._num_parts_of_file[distinct] == 0
        emptied, lasts, states = distinct[is_empty], firsts[is_empty], parts["entry"]["state"]
        was_finished = (states[lasts] == STORED) | (states[lasts] == DOOMED)
        self._states[slots] = states[:] = FREE
        states[lasts] = np.where(was_finished, DOOMED, ABANDONED)
        self._free_files[self._num_free_files :][: len(emptied)] = emptied
        self._num_free_files += len(emptied)
        self.num_parts -= len(slots)
        return parts

    def live_parts(self, start: int, num_slots: int) -> Records:
        return self.parts[start:][:num_slots].compress(self._states[start:][:num_slots] != FREE)

    def _insert(self, parts: Records) -> None:
        slots, tags, specs = parts["entry"]["slot"], parts["file_tag"], parts["entry"]["spec"]
        order, starts_file = np.lexsort((tags, specs)), np.ones(len(parts), np.bool_)
        starts_file[1:] = (np.diff(tags[order]) != 0) | (np.diff(specs[order]) != 0)
        own_numbers = starts_file.cumsum() - 1
        files = self._new_files(int(starts_file.sum()))
        self._file_of_slot[slots[order]], self._num_parts_of_file[files] = files[own_numbers], np.bincount(own_numbers)
        self.parts.put(slots, parts)
        for name in ("file_key", "file_tag", "blkid"):
            self.places[name][slots] = parts[name]
        self.places["spec"][slots], self.places["storage"][slots] = specs, self._storage_number
        self.num_slots = max(self.num_slots, int(slots.max(initial=-1)) + 1)
        self.num_parts += len(parts)

    def _new_files(self, num_files: int) -> Int32Array:
        num_reused = min(num_files, self._num_free_files)
        self._num_free_files -= num_reused
        fresh = np.arange(self._num_files, self._num_files + num_files - num_reused, dtype=np.int32)
        self._num_files += len(fresh)
        return np.concatenate([self._free_files[self._num_free_files :][:num_reused], fresh])
