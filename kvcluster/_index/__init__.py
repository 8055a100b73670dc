"""The block table: which blocks are cached, how they hang together, and where their parts are."""
