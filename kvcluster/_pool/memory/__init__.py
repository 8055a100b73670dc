"""A pool's arena, from its creation to its deletion, and the directory of its parts."""
