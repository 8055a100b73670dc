"""The leader's dealings with pools."""
