"""Finding engines and following them."""
