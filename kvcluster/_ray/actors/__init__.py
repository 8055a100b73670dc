"""The actors, where they run, and what keeps them running."""
