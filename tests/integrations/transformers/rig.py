"""Tiny models with random weights, and a record of what they were made to compute."""

import contextlib

import torch

from tests.integrations.transformers.test_config import tiny_config, tiny_model

BLOCK_SIZE = 4
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}


def make_model(family="llama", **settings):
    # With larger weights than the default, the logits depend strongly on the context.
    return tiny_model(tiny_config(family, **{"initializer_range": 0.2} | settings))


def prompt(length, seed=0):
    return torch.randint(3, 32, (1, length), generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def computed(model):
    """The number of tokens in each of the model's steps."""
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1])):
        yield lengths


def assert_same_output(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=2e-4, rtol=0)
