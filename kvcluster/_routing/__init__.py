"""Which replica serves a request. These classes do no I/O, so `optimize` runs the same ones as a real router."""
