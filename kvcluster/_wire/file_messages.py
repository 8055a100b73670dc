"""The messages between the gateway and the leader, about blocks in shared files."""
