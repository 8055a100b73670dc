"""The names of shared files: `<root><instance>/<spec>/<first key>_<tag>`.

The tag differs for every allocation, so no path is ever handed out twice. That is what keeps a late writer, or a
late deletion, from touching another block.
"""

import hashlib
import re

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.settings.shared_files import URI_SCHEMES, Storage

_MAX_FOLDER_CHARS = 200
_UNSAFE_BYTE = re.compile(rb"^\.|[^A-Za-z0-9_.-]")
_FOLDER_NAME = re.compile(r"[A-Za-z0-9_~-][A-Za-z0-9_.~-]*")


def folder_name(name: str) -> str:
    """A name of its own for each text, which means the same in a path and in a URI, and never starts with a dot."""
    data = name.encode("utf-8", "surrogatepass")
    escaped = _UNSAFE_BYTE.sub(lambda unsafe: b"~%02x" % ord(unsafe[0]), data).decode()
    if len(escaped) <= _MAX_FOLDER_CHARS:
        return escaped
    return f"{escaped[:128]}~~{hashlib.sha256(data).hexdigest()}"


def is_folder_name(name: str) -> bool:
    return _FOLDER_NAME.fullmatch(name) is not None


def file_name(file_key: int, file_tag: int) -> str:
    return f"{file_key:x}_{file_tag:016x}"


def uri_prefixes(storage: Storage, definition: InstanceDefinition) -> list[str]:
    """By spec: what comes before the file's name."""
    start = f"{URI_SCHEMES[storage.kind]}://{storage.name}{storage.root_path}{folder_name(definition.instance_id)}"
    return [f"{start}/{folder_name(name)}/" for name, _ in definition.specs]


def uri(prefix: str, file_key: int, file_tag: int, blkid: int, num_bytes: int) -> str:
    return f"{prefix}{file_name(file_key, file_tag)}?blkid={blkid}&size={num_bytes}"
