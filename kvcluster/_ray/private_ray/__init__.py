"""The Ray that kvcluster starts on loopback when there is none."""
