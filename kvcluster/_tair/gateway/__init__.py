"""tair-kvcache's gRPC and HTTP protocols, translated onto the leader. docs/gateway.md describes them."""
