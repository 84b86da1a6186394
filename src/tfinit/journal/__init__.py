"""What an apply did to its resources, and which of them its state lacks."""
