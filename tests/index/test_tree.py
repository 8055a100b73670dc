import random

import numpy as np
import pytest

from kvcluster._index.removal import hold
from kvcluster._index.tree import expect_blocks, find_all, new_tree

KEY_KINDS = {
    "counting": lambda number: number,
    "high bits only": lambda number: number << 48,
    "negative": lambda number: -(2**63) + 4096 * number,
}


def longest_bucket(tree):
    blocks, length = tree.buckets[: tree.totals["num_buckets"][0]], 0
    while len(blocks := blocks[blocks != 0]):
        blocks, length = tree.blocks["next"][blocks], length + 1
    return length


@pytest.mark.parametrize(("expected_blocks", "first_expecting_step"), [(0, 0), (777, 0), (1 << 20, 0), (1 << 20, 55)])
@pytest.mark.parametrize("kind", KEY_KINDS)
def test_the_tree_finds_what_a_dict_does_as_it_grows_and_shrinks(kind, expected_blocks, first_expecting_step):
    rng, model, universe = random.Random(expected_blocks), {}, [*map(KEY_KINDS[kind], range(1500))]
    tree = new_tree(3 * len(universe))
    for step in range(120):
        if step == first_expecting_step:
            expect_blocks(tree, expected_blocks)
        instance, is_adding = rng.choice([1, 2, 4096]), rng.random() < (0.9 if step % 60 < 40 else 0.1)
        keys = [
            key for key in rng.sample(universe, rng.choice([1, 64, 65, 700])) if ((instance, key) in model) != is_adding
        ]
        hold(tree, instance, 0, np.array(keys, np.int64), 1 if is_adding else -1)
        for key, block in zip(keys, find_all(tree, instance, np.array(keys, np.int64)).tolist(), strict=True):
            if is_adding:
                model[instance, key] = block
            else:
                del model[instance, key]
        assert find_all(tree, instance, np.array(universe)).tolist() == [model.get((instance, k), 0) for k in universe]
        assert len(set(model.values()) - {0}) == len(model) == tree.totals["num_blocks"][0]
    assert longest_bucket(tree) <= 10


def test_pinned_keys_or_an_empty_pool_do_not_cost_a_load_its_buckets():
    tree = new_tree(10_000)
    hold(tree, 1, 0, np.arange(10), 1)
    expect_blocks(tree, 10_000)
    expect_blocks(tree, 0)
    assert tree.totals["num_buckets"][0] >= 10_000
    assert find_all(tree, 1, np.arange(10)).all()


def test_freed_rows_are_used_again():
    tree = new_tree(100)
    for first in range(0, 5000, 100):
        for change in (1, -1):
            hold(tree, 1, 0, np.arange(first, first + 100), change)
    assert (tree.totals["num_rows"][0], tree.totals["num_blocks"][0]) == (101, 0)
