"""The messages that move a pool's blocks to other pools."""
