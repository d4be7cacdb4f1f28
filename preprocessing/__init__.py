"""From a picture's bytes to a model's input. Imports no torch."""
