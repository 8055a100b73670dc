"""The ways between pages and a `Cache`: in place for host memory, and staged for a device."""
