"""What clients map of a pool: its arena, and the checksums of parts."""
