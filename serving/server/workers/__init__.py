"""With TORCHCRATE_WORKERS, other processes serve the clients, around one that holds the model and queue."""
