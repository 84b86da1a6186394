"""Run records: their format, and where they are kept."""
