"""Moving bytes between a caller's buffers and the pools."""
