"""Docker or Podman: images, containers and archives."""
