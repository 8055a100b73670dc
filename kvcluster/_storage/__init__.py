"""Where bytes live: the shared-memory arena, its allocator, and checksummed copies."""
