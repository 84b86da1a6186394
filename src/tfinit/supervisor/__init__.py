"""The loop that joins the rest, the command, and the sockets of other tfinits."""
