"""How a write says which specs each key takes, and what counts as already written."""

# A block is skipped if it has...
NEEDS_ANY_LOCATION = 0  # any location, even a partial one: the Stub without spec groups
NEEDS_ONE_LOCATION = 1  # one location with all the specs: the Stub with spec groups
NEEDS_EACH_SPEC = 2  # every spec somewhere, and only the missing ones are written: Cache
NEVER_SKIPPED = 3  # whatever it has: the caller has already left out the blocks with enough replicas

# In place of a key's spec set:
NO_SPEC_SET = -1  # the key is there only as a parent
UNWRITABLE = -2  # its spec group's name is empty, so the call fails unless the block can be skipped

# One slice of a write names at most this many keys, and makes about this many parts.
SLICE_KEYS = SLICE_PARTS = 1 << 12
