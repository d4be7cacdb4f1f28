"""Runs on the user's machine: settings, export, image, shipping."""
