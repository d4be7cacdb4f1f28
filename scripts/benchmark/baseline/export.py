"""Script and save a torchvision model, with an input and its output: export.py MODEL WEIGHTS PICTURE."""

import sys

import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

name, weights, picture = sys.argv[1:]
model = torchvision.models.get_model(name).eval()
model.load_state_dict(load_file(weights))
steps = [
    transforms.Resize(235, transforms.InterpolationMode.BICUBIC),
    transforms.CenterCrop(224),
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
sample = transforms.Compose(steps)(Image.open(picture).convert("RGB"))[None]
torch.jit.script(model).save("model.pt")
with torch.no_grad():
    torch.save((sample, model(sample)), "proof.pt")
