"""Slices of a key or two. With the real sizes, no request to so small a cluster would let another one in."""

from kvcluster._manager import index
from kvcluster._manager.manager import Manager
from kvcluster._manager.serving import allocation, lookups, open_writes, removals


def shorten_slices(patch, num_keys):
    """The kernels' own bounds are compiled in. So they get fewer keys, and the compiled step is left out."""
    allocate = index.Index.allocate

    def allocate_some(self, instance, request, wall_s, earlier=index.NO_SLICE):
        return allocate(self, instance, request._replace(keys=request.keys[: earlier.stop + num_keys]), wall_s, earlier)

    patch.setattr(index.Index, "allocate", allocate_some)
    patch.setattr(Manager, "open_step", lambda *_: None)
    patch.setattr(index, "_SWEEP_SLICE_BLOCKS", 2 * num_keys)
    patch.setattr(removals, "_SLICE_PARTS", num_keys)
    for module in (allocation, lookups):
        patch.setattr(module, "SLICE_KEYS", num_keys)
    for module in (allocation, open_writes):
        patch.setattr(module, "SLICE_PARTS", num_keys)
