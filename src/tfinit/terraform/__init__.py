"""An engine's files: its working directory, plans, credentials and plugin cache."""
