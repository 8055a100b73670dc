"""Administrative calls."""
