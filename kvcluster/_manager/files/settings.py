"""What the cluster's state says about shared files."""

import msgspec


class FileSettings(msgspec.Struct, frozen=True):
    pass
