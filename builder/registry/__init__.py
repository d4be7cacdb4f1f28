"""A client for OCI registries, and uploading an image with it."""
