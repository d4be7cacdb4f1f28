"""What a checkpoint or a configuration says about its model. Imports no torch."""
