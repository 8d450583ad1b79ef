"""Tiny timm models in folders, and images of noise."""

import json

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

SIZE = 16
PREPROCESSING = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "interpolation": "bilinear", "crop_pct": 0.8}
MODELS = {
    "vit": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}, "head"),
    "resnet": ("resnet10t", {"channels": [8, 8, 8, 8], "stem_width": 8}, "fc"),
}


def save_model(folder, name="vit", classes=("x", "y")):
    """A folder as the hub holds one. The ViT has no BatchNorm; the ResNet has."""
    architecture, arguments, head = MODELS[name]
    fixed = {"img_size": SIZE} if name == "vit" else {}
    # At SIZE the ResNet would stride over a 1x1 map, where torch's bf16 kernel for AMX CPUs leaves garbage gradients.
    size = SIZE if fixed else 2 * SIZE
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=len(classes), **arguments, **fixed)
    stored = {"input_size": [3, size, size], "fixed_input_size": bool(fixed), "classifier": head, **PREPROCESSING}
    config = {"architecture": architecture, "num_classes": len(classes), "label_names": list(classes)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"model_args": arguments, "pretrained_cfg": stored}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def load_model(folder):
    """With plain timm."""
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def save_image(path, seed=0, size=(24, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path)
    return path


def save_class_folders(folder, classes="abc", each=3, seed=0):
    """Gives (path, class number) in the order in which the job takes them: one from each class in turn."""
    return [
        (save_image(folder / name / f"{number}.png", (seed, number, target)), target)
        for number in range(each)
        for target, name in enumerate(classes)
    ]


def as_batch(images, model):
    """By the model's own preprocessing, as timm's documentation does it."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(Image.open(path).convert("RGB")) for path, _ in images])
    return inputs, torch.tensor([target for _, target in images])


LR = 0.05
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "shuffle": False}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 2, "augment": False, "label_smoothing": 0.1}


def plain_training(model, images):
    """Nine images at four a step end each epoch on a single one. The model stays in evaluation mode."""
    inputs, labels = as_batch(images, model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, lines = torch.optim.SGD(trained, lr=LR), []
    for x, y in [*zip(inputs.split(4), labels.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        lines.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(trained, torch.inf).item()})
        optimizer.step()
    return lines
