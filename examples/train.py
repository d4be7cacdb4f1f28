"""A stand-in for your training run: teaches ShuffleNet three shapes, and saves what a trainer would.

Usage: python train.py FOLDER. Writes last.ckpt, labels.txt, and pictures in val/<class>/.
"""

import argparse
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision import models, transforms

CLASSES = ["disc", "stripes", "triangle"]
SIDE = 64
to_input = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])


def draw(label: int) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), tuple(random.choices(range(40), k=3)))
    pen, ink = ImageDraw.Draw(picture), tuple(random.choices(range(200, 256), k=3))
    centre = (random.randint(26, 38), random.randint(26, 38))
    if CLASSES[label] == "disc":
        pen.circle(centre, 24, ink)
    elif CLASSES[label] == "triangle":
        pen.regular_polygon((centre, 20), 3, fill=ink)
    else:
        for top in range(random.randrange(8), SIDE, 8):
            pen.rectangle((0, top, SIDE, top + 3), ink)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    model = models.shufflenet_v2_x0_5(num_classes=len(CLASSES))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    labels = torch.arange(12) % len(CLASSES)
    for _ in range(args.steps):
        batch = torch.stack([to_input(draw(label)) for label in labels.tolist()])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
        schedule.step()

    for label, name in enumerate(CLASSES):
        (folder := args.folder / "val" / name).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            draw(label).save(folder / f"{number}.png")
    (args.folder / "labels.txt").write_text("\n".join(CLASSES) + "\n")
    state = {
        f"module.{key}": value for key, value in model.state_dict().items()
    }  # as DataParallel names them
    torch.save({"model": state, "optimizer": optimizer.state_dict(), "args": args}, args.folder / "last.ckpt")


if __name__ == "__main__":
    main()
