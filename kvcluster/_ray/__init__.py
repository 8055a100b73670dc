"""kvcluster on Ray: starting and finding clusters, their actors, the GCS, and a private Ray for one machine."""
