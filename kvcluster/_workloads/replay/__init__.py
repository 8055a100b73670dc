"""`kvcluster replay`: a trace, or generated chats, through a real cluster."""
