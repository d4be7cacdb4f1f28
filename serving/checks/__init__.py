"""The checks that an image runs on itself, in the smoke test and before the server turns ready."""
