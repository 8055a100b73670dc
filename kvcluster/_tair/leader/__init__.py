"""The leader's handling of requests about shared files."""
