"""How a block is cut into specs. A read is of whole specs, so they are as small as the cluster allows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.limits import MAX_SPECS
from kvcluster.worker._transfer.routing import overlap, stages_of, within


class Cover(NamedTuple):
    """The specs that hold some layers and columns. `layers` may be more than were asked for."""

    bands: list[range]
    columns: range

    @property
    def layers(self) -> range:
        return range(self.bands[0].start, self.bands[-1].stop)

    @property
    def num_specs(self) -> int:
        return len(self.bands) * len(self.columns)

    def by_spec(self, cells: NDArray[np.uint8]) -> dict[str, NDArray[np.uint8]]:
        """Buffers for a `Cache`, from an array `[block, column, layer, byte]`."""
        layers = self.layers
        return {
            spec_name(band, column): cells[:, index, within(band, layers)]
            for band in self.bands
            for index, column in enumerate(self.columns)
        }


class Grid:
    """A spec is one column, which is a KV head or a slice of RNN state, of a band of layers.

    Bands do not cross the stages of the layout that stores them, since a spec has one writer. Bands of one layer are
    the same for every layout.
    """

    def __init__(self, layers_per_pp: Sequence[int], num_columns: int, cell_bytes: int, layers_per_spec: int) -> None:
        self.cell_bytes, self._num_columns = cell_bytes, num_columns
        stages = stages_of(layers_per_pp)
        for depth in range(layers_per_spec, max(layers_per_spec, *layers_per_pp) + 1):
            self._bands = [stage[start : start + depth] for stage in stages for start in range(0, len(stage), depth)]
            if len(self._bands) * num_columns <= MAX_SPECS:
                return
        raise ValueError(f"{len(self._bands)} stages of {num_columns} heads need more than {MAX_SPECS} specs")

    @property
    def specs(self) -> dict[str, int]:
        columns = range(self._num_columns)
        return {spec_name(band, column): len(band) * self.cell_bytes for band in self._bands for column in columns}

    def cover(self, layers: range, columns: range) -> Cover:
        return Cover([band for band in self._bands if overlap(band, layers)], columns)

    def is_aligned(self, layers_per_pp: Sequence[int]) -> bool:
        """Whether each band lies within one of these stages."""
        starts = {band.start for band in self._bands}
        return all(stage.start in starts for stage in stages_of(layers_per_pp) if stage)


def spec_name(band: range, column: int) -> str:
    return f"l{band.start}-{band.stop - 1}.h{column}"
