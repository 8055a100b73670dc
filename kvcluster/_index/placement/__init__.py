"""Where blocks go: the room for a write, its pools and victims, and moves. docs/placement.md has the rules."""
