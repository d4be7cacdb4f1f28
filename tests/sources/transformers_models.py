"""Small seeded transformers models, saved as a user would, and photographs to ask them about."""

import importlib.util
import io
from pathlib import Path

import pytest
import torch
import transformers as t
from PIL import Image

NAMES = dict(enumerate(["ant", "bee", "cow", "ant", "elk"]))
SQUARE = {"height": 32, "width": 32}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = {**LAYERS, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
TEXT = {**LAYERS, "intermediate_size": 16, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
CROP = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
DETR = {
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "d_model"], 32),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    "num_queries": 8,
    "id2label": NAMES,
}
RT_DETR = {
    **DETR,
    "decoder_layers": 2,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [8, 16, 16],
    "decoder_in_channels": [32] * 3,
}
NECK = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}


def vit(**options):
    config = t.ViTConfig(**{**VIT, "id2label": NAMES, **options})
    return t.ViTForImageClassification(config), t.ViTImageProcessor(size=SQUARE)


def clip(kind=t.CLIPModel):
    config = t.CLIPConfig(vision_config=VIT, text_config=TEXT, projection_dim=12)
    return kind(config if kind is t.CLIPModel else config.vision_config), t.CLIPImageProcessor(**CROP)


def detr(kind=t.DetrForObjectDetection, **processor):
    config = kind.config_class(backbone_config=t.ResNetConfig(**RESNET, out_features=["stage4"]), **DETR)
    size = {"shortest_edge": 90, "longest_edge": 150}
    is_conditional = kind is t.ConditionalDetrForObjectDetection
    maker = t.ConditionalDetrImageProcessor if is_conditional else t.DetrImageProcessor
    return kind(config), maker(**{"size": size, **processor})


def rt_detr(kind=t.RTDetrForObjectDetection, **processor):
    config = kind.config_class(
        backbone_config=t.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4]), **RT_DETR
    )
    return kind(config), t.RTDetrImageProcessor(**{"size": {"height": 64, "width": 96}, **processor})


def segformer(names=NAMES):
    lists = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = t.SegformerConfig(**lists, decoder_hidden_size=8, id2label=names)
    return t.SegformerForSemanticSegmentation(config), t.SegformerImageProcessor(size=64)


def dpt():
    config = t.DPTConfig(
        **{**VIT, "num_hidden_layers": 4, "patch_size": 16}, **NECK, backbone_out_indices=[0, 1, 2, 3]
    )
    return t.DPTForDepthEstimation(config), t.DPTImageProcessor(size=SQUARE)


def depth_anything():
    backbone = t.Dinov2Config(
        **{**LAYERS, "num_hidden_layers": 4},
        image_size=56,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = t.DepthAnythingConfig(backbone_config=backbone, reassemble_hidden_size=16, **NECK)
    processor = t.DPTImageProcessor(size=56, keep_aspect_ratio=True, ensure_multiple_of=14)
    return t.DepthAnythingForDepthEstimation(config), processor


def embedder(kind, processor=lambda: t.ViTImageProcessor(size=SQUARE), **config):
    return lambda: (kind(kind.config_class(**config)), processor())


def convnext_processor():
    return t.ConvNextImageProcessor(size={"shortest_edge": 32})


SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
MODELS = {
    "swin": embedder(t.SwinModel, **SWIN),
    "swin v2": embedder(t.Swinv2Model, **SWIN),
    "convnext features": embedder(t.ConvNextModel, convnext_processor, **STAGES),
    "convnext v2": embedder(t.ConvNextV2Model, convnext_processor, **STAGES),
    "regnet": embedder(t.RegNetModel, convnext_processor, **RESNET, groups_width=8),
    "bit": embedder(
        t.BitModel, lambda: t.BitImageProcessor(**CROP), **RESNET, num_groups=2, layer_type="preactivation"
    ),
    "beit": embedder(t.BeitModel, lambda: t.BeitImageProcessor(size=SQUARE, do_center_crop=False), **VIT),
    "deit": embedder(t.DeiTModel, lambda: t.DeiTImageProcessor(size=37, crop_size=SQUARE), **VIT),
    "mobilenet": embedder(
        t.MobileNetV2Model, lambda: t.MobileNetV2ImageProcessor(**CROP), depth_multiplier=0.1
    ),
    "dinov3": embedder(t.DINOv3ViTModel, **VIT, num_register_tokens=1),
    "dinov3 convnext": embedder(t.DINOv3ConvNextModel, hidden_sizes=[8] * 4, depths=[1] * 4),
    "conditional detr": lambda: detr(t.ConditionalDetrForObjectDetection),
    "vit": vit,
    "multilabel": lambda: vit(problem_type="multi_label_classification"),
    "one logit": lambda: vit(id2label={0: "flawed"}),
    "regression": lambda: vit(problem_type="regression"),
    "convnext": lambda: (
        t.ConvNextForImageClassification(t.ConvNextConfig(**STAGES, id2label=NAMES)),
        t.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "bgr": lambda: (vit()[0], t.MobileViTImageProcessor(**CROP)),
    "divided twice": lambda: (vit()[0], t.EfficientNetImageProcessor(size=SQUARE, include_top=True)),
    "unscaled": lambda: (
        vit()[0],
        t.ViTImageProcessor(size=SQUARE, do_rescale=False, image_mean=99, image_std=60),
    ),
    "dinov2": lambda: (
        t.Dinov2Model(t.Dinov2Config(**LAYERS, image_size=32, patch_size=8)),
        t.BitImageProcessor(**CROP),
    ),
    "registers": lambda: (
        t.Dinov2WithRegistersModel(t.Dinov2WithRegistersConfig(**LAYERS, image_size=32, patch_size=8)),
        t.BitImageProcessor(**CROP),
    ),
    "resnet": lambda: (
        t.ResNetModel(t.ResNetConfig(**RESNET)),
        t.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "vit features": lambda: (t.ViTModel(t.ViTConfig(**VIT)), t.ViTImageProcessor(size=SQUARE)),
    "clip": clip,
    "clip projection": lambda: clip(t.CLIPVisionModelWithProjection),
    "clip vision": lambda: clip(t.CLIPVisionModel),
    "siglip": lambda: (
        t.SiglipModel(t.SiglipConfig(vision_config=VIT, text_config=TEXT)),
        t.SiglipImageProcessor(size=SQUARE),
    ),
    "siglip vision": lambda: (
        t.SiglipVisionModel(t.SiglipVisionConfig(**VIT)),
        t.SiglipImageProcessor(size=SQUARE),
    ),
    "detr": detr,
    "stretched detr": lambda: detr(size={"height": 64, "width": 96}),
    "table transformer": lambda: detr(t.TableTransformerForObjectDetection),
    "rt-detr": rt_detr,
    "rt-detr v2": lambda: rt_detr(t.RTDetrV2ForObjectDetection),
    "segformer": segformer,
    "dpt": dpt,
    "depth anything": depth_anything,
}


def saved(make, folder):
    """transformers starts weights so small that the outputs hardly depend on the picture."""
    torch.manual_seed(0)
    model, processor = make()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=1.3 * parameter[0].numel() ** -0.5)
        else:
            parameter.data += 0.1 * torch.randn_like(parameter)
    with torch.no_grad():  # batch norms learn the scale of their inputs
        for part in model.eval().modules():
            if isinstance(part, torch.nn.BatchNorm2d):
                part.train().momentum = 1
        if any(part.training for part in model.modules()):
            model(**processor([opened(data).resize((90, 90)) for data in photographs()], return_tensors="pt"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def photographs():
    """The bytes of a tall, a wide and a nearly square photograph, and of a strip, from installed packages."""

    def read(package, path):
        return (Path(importlib.util.find_spec(package).origin).parent / path).read_bytes()

    bus, footballers = (read("ultralytics", f"assets/{name}.jpg") for name in ("bus", "zidane"))
    Image.open(io.BytesIO(bus)).crop((0, 380, 810, 691)).save(strip := io.BytesIO(), "PNG")
    return [bus, footballers, read("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"), strip.getvalue()]


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def assert_same_scores(predictions, expected, tolerance):
    """`expected` is from transformers' pipeline, with every class."""
    assert predictions[0]["label"] == expected[0]["label"]
    assert len(predictions) == len(expected)
    ours, theirs = (
        sorted((item["label"], item["score"]) for item in each) for each in (predictions, expected)
    )
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    assert [score for _, score in ours] == pytest.approx([score for _, score in theirs], abs=tolerance)


@torch.no_grad()
def detected(model, processor, picture, least):
    """(label, score, box) for each object, as transformers' documentation finds them."""
    outputs = model(**processor(picture, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, least, [picture.size[::-1]])
    boxes = found["boxes"].clamp(torch.zeros(4), torch.tensor(picture.size * 2))
    names = [model.config.id2label[index] for index in found["labels"].tolist()]
    return list(zip(names, found["scores"].tolist(), boxes.tolist(), strict=True))


def assert_same_objects(detections, expected, tolerance, pixels):
    assert len(detections) == len(expected) > 0
    for name, score, box in expected:
        wanted = {
            "label": name,
            "score": pytest.approx(score, abs=tolerance),
            "box": pytest.approx(box, abs=pixels),
        }
        assert wanted in [{key: item[key] for key in wanted} for item in detections]
