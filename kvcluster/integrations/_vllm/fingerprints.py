"""Fingerprints of weights, by content. Where they lie and when they were written makes no difference."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO

import xxhash

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# A `download_dir` has only the weights.
_SNAPSHOT_MARKERS = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")
# Up to this size in all, every byte counts. Larger checkpoints are sampled.
_MAX_WHOLE_BYTES = 2 << 30
_READ_BYTES = 4 << 20
_SAMPLE_BYTES = 4096
_SAMPLES_PER_TENSOR = 4
_SAMPLES_PER_OPAQUE_FILE = 4096
_MAX_HEADER_BYTES = 100 << 20


def find_files(name: str, revision: str | None = None, download_dir: str | None = None) -> list[Path]:
    """The weights, configuration and code at a path, or of a downloaded Hugging Face model. Raises `OSError`."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return [path]
    folder = path if path.is_dir() or path.is_absolute() else _snapshot(name, revision, download_dir)
    files = sorted(file for file in folder.iterdir() if _is_relevant(file))
    weights = [file for file in files if file.suffix in _WEIGHT_SUFFIXES]
    if not weights:
        raise FileNotFoundError(f"{folder} holds no weights")
    # Which other files of a commit have been downloaded differs from node to node.
    return weights if hub_commit(files) else files


def _is_relevant(file: Path) -> bool:
    return (file.suffix in (*_WEIGHT_SUFFIXES, ".py") or file.name.endswith("config.json")) and file.is_file()


def _snapshot(name: str, revision: str | None, download_dir: str | None) -> Path:
    from huggingface_hub import try_to_load_from_cache

    # vLLM pins a branch to a commit before it loads.
    revision = getattr(revision, "resolved", revision)
    for marker in _SNAPSHOT_MARKERS:
        try:
            found = try_to_load_from_cache(name, marker, download_dir, revision)
        except ValueError:
            break
        if isinstance(found, str):
            return Path(found).parent
    raise FileNotFoundError(f"{name!r} is neither a local path nor a downloaded Hugging Face model")


def last_change_ns(files: list[Path]) -> int:
    """When a file, or a link or folder on the way to it, was last replaced. Copying tools restore other times."""
    steps = {step for file in files for path in (file.absolute(), file.resolve()) for step in (path, *path.parents)}
    stats = [step.lstat() for step in steps]
    # A folder's two times are equal after an entry was added, which is harmless, and differ after it was renamed.
    return max(s.st_ctime_ns for s in stats if not S_ISDIR(s.st_mode) or s.st_ctime_ns != s.st_mtime_ns)


def stamp(files: list[Path]) -> list[tuple[str, int, int, int]]:
    """Differs whenever the content may, and costs no reading."""
    return [(str(file), (s := file.stat()).st_ino, s.st_size, s.st_ctime_ns) for file in files]


def hub_commit(files: list[Path]) -> str:
    """The commit, if the files lie in Hugging Face's cache."""
    folder = files[0].parent
    return folder.name if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--") else ""


def fingerprint(files: list[Path], max_whole_bytes: int = _MAX_WHOLE_BYTES) -> str:
    sizes = [file.stat().st_size for file in files]
    digest = xxhash.xxh3_128(hub_commit(files).encode())
    for path, size in zip(files, sizes, strict=True):
        digest.update(json.dumps([path.name, size]).encode())
        is_whole = sum(sizes) <= max_whole_bytes or path.suffix not in _WEIGHT_SUFFIXES
        with path.open("rb", buffering=0) as file:
            for start, num_bytes in _everything(size) if is_whole else _samples(file, size):
                digest.update(os.pread(file.fileno(), num_bytes, start))
    return digest.hexdigest()


def _everything(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(_READ_BYTES, size - start)) for start in range(0, size, _READ_BYTES))


def _samples(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """A safetensors file's header and pieces of each of its tensors, or evenly spread pieces of any other file."""
    header_bytes = int.from_bytes(file.read(8), "little")
    try:
        if header_bytes > min(size, _MAX_HEADER_BYTES):
            raise ValueError("not safetensors")
        entries = json.loads(file.read(header_bytes))
        tensors = sorted(entry["data_offsets"] for name, entry in entries.items() if name != "__metadata__")
    except (ValueError, KeyError, TypeError, AttributeError):
        yield from _spread(0, size, _SAMPLES_PER_OPAQUE_FILE)
        return
    yield from _everything(8 + header_bytes)
    for start, stop in tensors:
        yield from _spread(8 + header_bytes + start, stop - start, _SAMPLES_PER_TENSOR)


def _spread(start: int, num_bytes: int, num_samples: int) -> Iterator[tuple[int, int]]:
    if num_bytes <= num_samples * _SAMPLE_BYTES:
        yield start, num_bytes
        return
    for index in range(num_samples):
        yield start + (num_bytes - _SAMPLE_BYTES) * index // (num_samples - 1), _SAMPLE_BYTES
