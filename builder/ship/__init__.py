"""From an image to a registry and a cluster."""
