"""``tfinit check``: the settings in a manifest that defeat a graceful stop."""
