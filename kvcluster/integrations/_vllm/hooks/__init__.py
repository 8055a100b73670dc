"""What the connector needs of vLLM beyond the interface for connectors."""
