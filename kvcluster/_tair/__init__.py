"""All that exists only for tair-kvcache's clients: the gateway, and the blocks that they keep in shared files."""
