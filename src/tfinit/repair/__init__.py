"""``tfinit recover --repair``: mending the state of a run that blocks a retry."""
