"""What kvcluster's processes say to each other, with no I/O."""
