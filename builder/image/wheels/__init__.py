"""The image's Python packages: resolving, downloading and unpacking them."""
