"""Where a client without Ray gets the cluster's secret."""

import os
from pathlib import Path

from kvcluster._contract.config import read_text_file


def secret_from_environment() -> str:
    """`KVCLUSTER_SECRET`, or the content of the file `KVCLUSTER_SECRET_FILE`, or nothing."""
    secret, path = (os.environ.get(name, "").strip() for name in ("KVCLUSTER_SECRET", "KVCLUSTER_SECRET_FILE"))
    if secret or not path:
        return secret
    words = read_text_file(Path(path).expanduser()).split()
    if len(words) != 1:
        raise ValueError(f"{path} must hold the cluster's secret and nothing else")
    return words[0]
