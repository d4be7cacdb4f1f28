"""Reload the model in the container, compare its output, and print the best class."""

import torch

sample, expected = torch.load("/model/proof.pt")
with torch.no_grad():
    output = torch.jit.load("/model/model.pt")(sample)
torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)
print(int(output.argmax()))
