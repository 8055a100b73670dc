"""What the scheduler decides for each request: its look-up, its load, and what it offers to save."""
