"""Sockets: the servers' event loop, and clients' blocking connections."""
