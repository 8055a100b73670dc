"""Tiny models with random weights, and a record of what they were made to compute."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from kvcluster.integrations._transformers import trial
from tests.integrations.transformers.test_config import tiny_config, tiny_model

BLOCK_SIZE = 4
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}


def make_model(family="llama", **settings):
    # With larger weights than the default, the logits depend strongly on the context.
    return tiny_model(tiny_config(family, **{"initializer_range": 0.2} | settings))


def prompt(length, seed=0):
    return torch.randint(3, 32, (1, length), generator=torch.Generator().manual_seed(seed))


class before_each_step(TorchFunctionMode):
    """Calls `action` with the tokens of each step on this thread. A hook would turn the cache off."""

    def __init__(self, model, action):
        super().__init__()
        self._embeddings, self._action = model.get_input_embeddings(), action

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.nn.functional.embedding and arguments[1] is self._embeddings.weight:
            self._action(arguments[0])
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def computed(model):
    """The number of tokens in each of the model's steps, but for those that try out a changed model."""
    lengths = []

    def note(tokens):
        if tuple(tokens[0].tolist()) not in (trial._TEXT, trial._OTHER_ENDING):
            lengths.append(tokens.shape[1])

    with before_each_step(model, note):
        yield lengths


def assert_same_output(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=2e-4, rtol=0)
