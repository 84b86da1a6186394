"""Options and subcommands."""
