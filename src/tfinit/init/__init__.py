"""The supervisor, its command, and the other ways in which a stop can come."""
