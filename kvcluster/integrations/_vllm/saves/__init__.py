"""The scheduler's side of saving: when blocks go, the writes that they fill, and the pages that they hold."""
