"""The client: `Stub`, `Cache`, and the connections that they share."""
