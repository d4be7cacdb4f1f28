"""What differs between two model folders: their settings, and their answers for pictures."""
