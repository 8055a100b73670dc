"""Settings, and the reading of what people type."""
