"""The parts of the trials on a real kubelet."""
