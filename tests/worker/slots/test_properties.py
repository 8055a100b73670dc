"""Random settings and operations, against sequences kept as plain arrays."""

import random

import numpy as np
import pytest

from kvcluster.worker import KVShape, Rope, ShiftMode, SlotManager
from tests.worker.slots.reference import assert_same_bits, random_tokens, turned


def random_rope(rng, head_dim):
    return Rope(
        rotary_dim=rng.choice([head_dim, 2 * rng.randint(1, head_dim // 2)]),
        base=rng.choice([100, 1e4]),
        pairing=rng.choice(["half_split", "interleaved"]),
        channels=rng.choice(["first", "last"]),
        scaling=rng.choice([None, {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}]),
    )


class Trial:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        width, is_mla, is_tiled = rng.choice([1, 2, 3, 4, 7, 16, 20]), rng.random() < 0.2, rng.random() < 0.6
        shape = KVShape(
            num_layers=rng.randint(1, 3),
            num_kv_heads=1 if is_mla else rng.randint(1, 3),
            head_dim=2 * width * rng.randint(1, 3),
            dtype=rng.choice(["bfloat16", "bfloat16", "float16", "float32"]),
            attention="mla" if is_mla else "default",
        )
        choices = [None, random_rope(rng, shape.head_dim), random_rope(rng, shape.head_dim)]
        self.ropes = rng.choices(choices, [1, 2, 2], k=shape.num_layers)
        self.rounding = rng.choice(
            ["nearest", "truncated_tables", "truncated"][: 3 if shape.dtype == "bfloat16" else 1]
        )
        self.is_int8 = not is_mla and rng.random() < 0.4
        self.slots = SlotManager(
            shape,
            num_slots=rng.choice([1, 16, 32] if is_tiled else [1, 3, 7]),
            max_seq_len=48 if is_tiled else rng.randint(5, 50),
            rope=self.ropes,
            value_dtype="int8" if self.is_int8 else None,
            tile_width=width if is_tiled else None,
            rounding=self.rounding,
        )
        # For each sequence: its keys, its values, and whether each token is as it would be without any shift.
        self.expected = {}
        # Turning through the slots first leaves the live ones scattered, across tiles too.
        for _ in range(rng.randrange(self.slots.num_slots)):
            self.slots.allocate("passing")
            self.slots.free("passing")
        for seq_id in range(min(self.slots.num_slots, rng.choice([2, 6]))):
            self.start(seq_id)

    def start(self, seq_id):
        self.slots.allocate(seq_id)
        empty, _ = random_tokens(self.slots.shape, 0)
        self.expected[seq_id] = (empty, empty, self.slots.max_seq_len)
        self.append(seq_id)

    def restart(self, seq_id):
        self.slots.free(seq_id)
        self.start(seq_id)

    def append(self, seq_id):
        old_keys, old_values, dropped_at = self.expected[seq_id]
        room = self.slots.max_seq_len - old_keys.shape[2]
        count = self.rng.choice([room, self.rng.randint(0, room)])
        keys, values = random_tokens(self.slots.shape, count, self.rng.getrandbits(32))
        self.slots.append(seq_id, keys, values)
        if self.is_int8:
            floats = values.astype(np.float32)
            scales = np.abs(floats).max(-1, keepdims=True) / np.float32(127)
            values = (np.rint(floats / scales).astype(np.int8) * scales).astype(values.dtype)
        values = keys if values is None else values
        joined = np.concatenate([old_keys, keys], 2), np.concatenate([old_values, values], 2)
        self.expected[seq_id] = (*joined, dropped_at)

    def shorten(self, seq_id):
        keys, values, dropped_at = self.expected[seq_id]
        length = self.rng.randint(0, keys.shape[2])
        self.slots.remove_tokens_at_end(seq_id, keys.shape[2] - length)
        self.expected[seq_id] = keys[:, :, :length], values[:, :, :length], dropped_at

    def shift(self, seq_id):
        rng, mode = self.rng, self.rng.choice(list(ShiftMode))
        if mode == ShiftMode.ALL or rng.random() < 0.5:
            move = self.random_move(min(keys.shape[2] for keys, *_ in self.expected.values()))
            moves = [(each, *move) for each in self.expected]
        else:
            chosen = rng.sample(list(self.expected), rng.randint(0, len(self.expected)))
            moves = [(each, *self.random_move(self.expected[each][0].shape[2])) for each in chosen]
        self.slots.shift(mode, [(seq_id, *move)] if mode == ShiftMode.ALL else moves)
        for each, dst, src, count in moves:
            keys, values, dropped_at = self.expected[each]
            kept = [*range(dst), *range(src, src + count)]
            keys, values = keys[:, :, kept], values[:, :, kept]
            for layer, rope in zip(keys, self.ropes, strict=True):
                layer[:, dst:] = turned(layer[:, dst:], rope, dst - src, self.rounding)
            self.expected[each] = keys, values, dropped_at if dst == src else min(dropped_at, dst)

    def random_move(self, length):
        dst, src = sorted(self.rng.randint(0, length // self.rng.choice([1, 3])) for _ in range(2))
        return dst, src, self.rng.choice([length - src, self.rng.randint(0, length - src)])

    def check(self):
        for seq_id, (keys, values, dropped_at) in self.expected.items():
            actual_keys, actual_values = self.slots.read(seq_id)
            assert_same_bits(actual_keys, keys)
            if self.slots.shape.attention != "mla":
                assert_same_bits(actual_values, values)
            assert self.slots.prefix_len(seq_id) == min(keys.shape[2], dropped_at)


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_slots_hold_what_plain_arrays_would(first_seed):
    for seed in range(first_seed, first_seed + 40):
        print("seed", seed)
        trial = Trial(seed)
        for _ in range(10):
            [step] = trial.rng.choices([trial.shift, trial.append, trial.shorten, trial.restart], [5, 3, 1, 1])
            step(trial.rng.choice(list(trial.expected)))
            trial.check()
            if step == trial.shift:
                for seq_id in trial.expected:
                    trial.append(seq_id)
