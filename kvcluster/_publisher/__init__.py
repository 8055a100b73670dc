"""The publisher: the managers' events for sinks, and the cluster's metrics."""
