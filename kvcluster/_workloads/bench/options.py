"""What a benchmark can be asked to do. Imports nothing heavy, so that a mistake is reported at once."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path


class Section(StrEnum):
    """In the order in which they run."""

    LOOKUP = "lookup"
    SMALL = "small"
    LOCAL = "local"
    TCP = "tcp"
    LOAD = "load"
    SCALE = "scale"
    FAILOVER = "failover"
    DISK = "disk"
    GATEWAY = "gateway"
    TREE = "tree"
    RESHARD = "reshard"
    SHIFT = "shift"


@dataclass(frozen=True)
class Sizes:
    num_blocks: int
    num_blocks_at_scale: int
    num_rounds: int
    # What a data row cycles through. It has to be far larger than the processor's caches.
    working_set_bytes: int
    # Call counts are divided by this.
    thinning: int
    num_failovers: int
    num_failovers_at_scale: int
    disk_block_bytes: int
    client_counts: tuple[int, ...]


FULL_SIZES = Sizes(1_000_000, 10_000_000, 12, 256 << 20, 1, 5, 3, 1 << 20, (1, 8, 64))
QUICK_SIZES = Sizes(6_400, 64_000, 2, 64 << 20, 4, 1, 1, 64 << 10, (2,))


@dataclass(frozen=True)
class BenchOptions:
    only: list[Section] = field(default_factory=list)
    quick: bool = False
    cluster: str | None = None
    disk_path: Path | None = None
    allow_open_ports: bool = False

    def __post_init__(self) -> None:
        if self.disk_path is not None and not self.disk_path.is_dir():
            raise ValueError(f"--disk-path {self.disk_path} is not a folder")

    @property
    def sections(self) -> list[Section]:
        return [section for section in Section if section in self.only or not self.only]

    @property
    def sizes(self) -> Sizes:
        return QUICK_SIZES if self.quick else FULL_SIZES
