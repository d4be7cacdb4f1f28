"""The other servers' applications. Each runs in a venv of its own, and all share `classifier`."""
