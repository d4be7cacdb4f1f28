"""A regular package, so that an installed one with this name cannot hide it."""
