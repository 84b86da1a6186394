"""Finding engines, following them while they live, and signalling them."""
