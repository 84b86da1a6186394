"""Standing between an engine and whatever calls it, and talking to nested tfinits."""
