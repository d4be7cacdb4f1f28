"""The HTTP side of the server: routes, and the guards before them."""
