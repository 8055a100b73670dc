"""The compiled step, which answers prefix look-ups from their frames without running Python."""
