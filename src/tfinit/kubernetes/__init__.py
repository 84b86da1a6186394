"""What is specific to pods: preStop, the termination message and the manifest check."""
