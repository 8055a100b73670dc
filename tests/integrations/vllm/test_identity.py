"""What makes two engines, or two requests, share blocks."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace as Fields

import numpy as np
import pytest

from kvcluster._client.instances import define_instance
from kvcluster._contract.identity import differences
from kvcluster._contract.keys import block_keys
from kvcluster.integrations._vllm.adapters import Adapters
from kvcluster.integrations._vllm.fingerprints import find_files, fingerprint, last_change_ns
from kvcluster.integrations._vllm.identity import Rank, identify, identify_weights
from kvcluster.integrations._vllm.keys import KeyChain, is_cacheable
from kvcluster.integrations._vllm.settings import Settings, read_settings
from tests.integrations.vllm.fakes import make_config, make_request

TENSOR_BYTES = (40_000, 16, 300_000)


def write_weights(folder, changed_byte=None, name="model.safetensors"):
    """Keeps the size and the modification time, as a careless swap might."""
    ends = np.cumsum([0, *TENSOR_BYTES]).tolist()
    header = json.dumps({f"t{index}": {"data_offsets": ends[index : index + 2]} for index in range(3)}).encode()
    data = bytearray(random.Random(0).randbytes(ends[-1]))
    if changed_byte is not None:
        data[changed_byte] ^= 1
    folder.mkdir(exist_ok=True)
    is_safetensors = name.endswith(".safetensors")
    (folder / name).write_bytes((len(header).to_bytes(8, "little") + header if is_safetensors else b"") + data)
    os.utime(folder / name, (1, 1))
    return str(folder)


def instance_id(config=None, group="default", block_size=16, **traits):
    return identify(config or make_config(), group, block_size, [1], {(0, 0): Rank([64], traits)}).instance_id


def test_what_keeps_two_engines_apart_can_be_named():
    def definition(config, **traits):
        found = identify(config, "default", 16, [1], {(0, 0): Rank([64], {"weights": ["a"], "vllm": "1"} | traits)})
        return define_instance(found.group, found.instance_id, found.block_size, found.specs, found.model)

    changed = make_config()
    changed.model_config.hf_config.to_dict = lambda: make_config().model_config.hf_config.to_dict() | {"theta": 5}
    found = differences(definition(make_config()), definition(changed, weights=["b"]))
    assert {each.field: each.second for each in found} == {"engine.architecture.theta": "5", "engine.weights": '["b"]'}


@pytest.mark.parametrize("swap", ["link", "folder", "nothing"])
def test_a_swap_of_a_link_or_a_folder_counts_as_a_change_of_the_weights(tmp_path, swap):
    write_weights(tmp_path / "old")
    write_weights(tmp_path / "new", changed_byte=5)
    (tmp_path / "model").symlink_to("old")
    before_ns = last_change_ns(find_files(str(tmp_path / "model")))
    time.sleep(0.05)  # File times advance in ticks.
    (tmp_path / "old" / "notes.txt").touch()
    if swap == "link":
        (tmp_path / "model").unlink()
        (tmp_path / "model").symlink_to("new")
    elif swap == "folder":
        (tmp_path / "old").rename(tmp_path / "older")
        (tmp_path / "new").rename(tmp_path / "old")
    assert (last_change_ns(find_files(str(tmp_path / "model"))) > before_ns) == (swap != "nothing")


def test_every_byte_of_small_weights_counts_and_their_place_does_not(tmp_path):
    original = fingerprint(find_files(write_weights(tmp_path / "a")))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b" / "README.md").write_text("notes")
    assert fingerprint(find_files(str(tmp_path / "b"))) == original
    for byte in random.Random(1).sample(range(sum(TENSOR_BYTES)), 5):
        assert fingerprint(find_files(write_weights(tmp_path / "a", byte))) != original


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_each_tensor_of_large_weights_counts(tmp_path, name):
    changes = [None, 0, TENSOR_BYTES[0] + 3, sum(TENSOR_BYTES) - 1]
    found = {fingerprint(find_files(write_weights(tmp_path, byte, name)), max_whole_bytes=0) for byte in changes}
    assert len(found) == len(changes)


def test_a_downloaded_model_is_found_by_name_and_its_commit_counts(tmp_path):
    pytest.importorskip("huggingface_hub", reason="comes with vLLM")
    snapshots, commits = tmp_path / "models--makers--model" / "snapshots", ["a" * 40, "b" * 40]
    snapshots.mkdir(parents=True)
    for commit in commits:
        write_weights(snapshots / commit)
    first, second = (fingerprint(find_files("makers/model", commit, str(tmp_path))) for commit in commits)
    (snapshots / commits[0] / "tokenizer_config.json").write_text("{}")
    assert second != first == fingerprint(find_files(str(snapshots / commits[0])))
    with pytest.raises(FileNotFoundError, match="neither a local path nor"):
        find_files("s3://bucket/model")


def test_weights_that_cannot_be_read_need_a_version(tmp_path):
    config = make_config(str(tmp_path))
    with pytest.raises(ValueError, match=r"holds no weights.*weights_version"):
        identify_weights(config, Settings())
    assert identify_weights(config, Settings(weights_version="1")) != identify_weights(
        config, Settings(weights_version="2")
    )


def test_weights_that_change_during_the_start_are_shared_with_nobody(tmp_path):
    settled = make_config(write_weights(tmp_path))
    assert identify_weights(settled, Settings()) == identify_weights(settled, Settings())
    racing = make_config(str(tmp_path), {"instance_id": "1"})
    assert identify_weights(racing, Settings()) != identify_weights(racing, Settings())


def test_each_trait_of_an_engine_changes_its_instance():
    changes = {
        "model_config.dtype": "float16",
        "model_config.quantization": "fp8",
        "model_config.hf_config.rope": {"rope_type": "yarn"},
        "model_config.disable_sliding_window": True,
        "model_config.multimodal_config.mm_processor_kwargs": {"max_pixels": 1},
        "cache_config.cache_dtype": "fp8",
        "parallel_config.decode_context_parallel_size": 2,
        "speculative_config": Fields(method="eagle"),
    }
    ids = [instance_id(make_config(changes=[change])) for change in changes.items()]
    ids += [instance_id(), instance_id(group="other"), instance_id(block_size=32), instance_id(back_ends="other")]
    assert len(set(ids)) == len(ids)


def test_the_models_path_never_counts_and_the_longest_context_only_where_it_changes_kv():
    longer, longrope = {"model_config.max_model_len": 256}, {"model_config.hf_config.rope": {"rope_type": "longrope"}}
    assert instance_id(make_config("/elsewhere", longer)) == instance_id()
    assert instance_id(make_config(changes=longer | longrope)) != instance_id(make_config(changes=longrope))


def test_each_rank_has_a_spec_for_each_group_it_has_layers_of():
    config, ranks = make_config(changes={"parallel_config.world_size": 2}), [Rank([8, 4], {}), Rank([0, 4], {})]
    identity = identify(config, "default", 32, [1, 2], {(0, 0): ranks[0], (1, 0): ranks[1]})
    assert identity.specs == {"pp0.tp0.g0": 8, "pp0.tp0.g1": 8, "pp1.tp0.g1": 8}
    assert identity.specs_by_token[ranks[1].token] == {1: "pp1.tp0.g1"}
    with pytest.raises(ValueError, match="only 1 of its 2 ranks"):
        identify(config, "default", 32, [1, 2], {(0, 0): ranks[0]})


def image(identifier, offset, length=3):
    return Fields(modality="image", identifier=identifier, mm_position=Fields(offset=offset, length=length))


def keys_of(weights_update="", adapter="", **changes):
    return KeyChain(make_request(range(12), **changes), 4, weights_update, adapter).up_to(12).tolist()


def test_plain_keys_are_the_caches_own_however_they_grow():
    chain = KeyChain(make_request(range(12), cache_salt="s"), 4)
    expected = block_keys(np.arange(12), 4, salt="s").tolist()
    for num_tokens in (3, 5, 4, 12, 9):
        assert chain.up_to(num_tokens).tolist() == expected[: num_tokens // 4]


def test_salts_adapters_and_images_cannot_stand_in_for_each_other():
    variants = [{}, {"cache_salt": "x"}, {"adapter": "x"}, {"weights_update": "x"}, {"cache_salt": "x", "adapter": "y"}]
    variants += [{"cache_salt": "xy"}, {"mm_features": [image("x", 0, 1), image("y", 1, 1)]}]
    variants += [{"mm_features": [item]} for item in (image("x", 0), image("x", 1), image("x", 0, 4), image("xy", 0))]
    keys = [key for variant in variants for key in keys_of(**variant)]
    assert len(set(keys)) == len(keys)


def test_an_image_changes_the_keys_from_its_first_block_on():
    first, second = (keys_of(mm_features=[image(name, 7)]) for name in "ab")
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
    chain = KeyChain(make_request(range(12), mm_features=[image("a", 7)]), 4)
    chain.up_to(4)
    assert chain.up_to(12).tolist() == first


def test_requests_whose_keys_would_miss_something_are_not_cached():
    changes = [{}, {"prompt_embeds": object()}, {"resumable": True}, {"cache_salt": "prefix-lm:4"}]
    assert [is_cacheable(make_request([1], **change)) for change in changes] == [True, False, False, False]


def everything_hashed():
    return [
        instance_id(names={"a", "b", "c", "d"}, thing=object()),
        keys_of("u", "a", cache_salt="s", mm_features=[image("i", 1)]),
    ]


def test_nothing_depends_on_the_hash_seed():
    code = f"from {__name__} import everything_hashed; print(everything_hashed())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == str(everything_hashed())


def test_an_adapter_that_changes_in_place_is_not_cached_until_it_is_loaded_anew(tmp_path):
    adapters = Adapters([])

    def find(number):
        return adapters.identify(Fields(lora_int_id=number, lora_name="a", lora_path=str(tmp_path))).result()

    assert find(1) is None
    write_weights(tmp_path)
    first = find(1)
    write_weights(tmp_path)
    assert find(1) is first and not first.is_ambiguous
    write_weights(tmp_path, changed_byte=5)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert find(1).is_ambiguous and find(1) is None
    assert find(2).fingerprint != first.fingerprint
    adapters.close()


@pytest.mark.parametrize(
    ("given", "message"),
    [({"secret": "s"}, "unknown setting 'secret'"), ({"lookup_timeout_s": 0}, "lookup_timeout_s.*greater than 0")],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        read_settings(given)
