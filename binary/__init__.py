"""The build of the single static file."""
