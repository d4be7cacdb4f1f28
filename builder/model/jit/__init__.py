"""Making TorchScript, and showing that it holds for other inputs and devices."""
