"""`Stub`: tair-kvcache's client interface."""
