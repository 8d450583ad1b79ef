"""Naming a timm model, and what it starts from."""

import json
from dataclasses import replace

import peft
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from engines.errors import UsageError
from engines.models.adapters.lora import Lora
from engines.models.loading import load_model
from engines.models.source import BorrowedModule, materialise
from finetune.modeling import channels_last
from finetune.modeling.image_model import ImageModel, is_image_model
from tests.support import images, tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_a_published_model_is_the_one_that_timm_loads(name):
    source, plain = ImageModel.named(name), timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert source.preprocessing == timm.data.resolve_model_data_config(plain)
    assert name == "resnet18" or len(source.handle(seed=0).reference()["revision"]) == 40
    assert source.class_names[:2] == ("n01440764", "n01443537")
    torch.testing.assert_close(load_model(source, CPU).state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_a_head_is_new_for_other_classes_even_if_they_are_as_many(tmp_path):
    stored = load_file(images.save_model(tmp_path / "base") / "model.safetensors")
    source = ImageModel.named(f"local-dir:{tmp_path / 'base'}")

    def changed(weights, others):
        return {name for name in others if not weights[name].equal(others[name])}

    other = replace(source, class_names=("y", "x"))
    assert changed(source.weights(seed=0), stored) == set()
    assert changed(other.weights(seed=0), other.weights(seed=0)) == set()
    assert changed(other.weights(seed=0), stored) == {"head.weight", "head.bias"}
    assert changed(other.weights(seed=0), other.weights(seed=1)) == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("architecture", "size", "arguments"),
    [
        # Its masks cannot be built on the meta device.
        ("swinv2_tiny_window8_256", 64, {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 1], "window_size": 4}),
        ("deit_tiny_distilled_patch16_224", 32, {"embed_dim": 12, "depth": 1}),
        ("test_efficientnet", 32, {}),
    ],
)
def test_a_saved_folder_gives_plain_timm_the_same_model(architecture, size, arguments, tmp_path):
    base = timm.create_model(architecture, num_classes=0, **arguments).eval()
    config = {"architecture": architecture, "num_classes": 0, "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": base.pretrained_cfg}))
    save_file(base.state_dict(), tmp_path / "model.safetensors")
    source = replace(ImageModel.named(str(tmp_path)), class_names=("a", "b", "c"), image_size=size)
    handle = source.handle(seed=0)
    assert all(parameter.is_meta for parameter in handle.model.parameters())
    model = materialise(handle, CPU)

    (out := tmp_path / "out").mkdir()
    handle.format.write_files(out, torch.float32)
    save_file(handle.format.to_stored(model.state_dict()), out / "model.safetensors")
    plain, batch = images.load_model(out), torch.randn(2, 3, size, size)
    assert plain(batch).equal(model(batch))
    assert timm.data.resolve_model_data_config(plain)["input_size"] == (3, size, size)
    assert ImageModel.named(str(out)).class_names == ("a", "b", "c")


def test_a_missing_tensor_is_an_error_also_under_a_new_head(tmp_path):
    file = images.save_model(tmp_path / "base") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "norm.weight"}, file)
    with pytest.raises(UsageError, match=r"Missing key.*norm.weight"):
        replace(ImageModel.named(str(file.parent)), class_names=("a", "b", "c")).weights(seed=0)


def test_a_wrong_name_is_explained(tmp_path):
    text_model = str(tiny.save_causal_lm(tmp_path / "llama"))
    for name, message in {
        "resnet81": "Did you mean resnet18",
        "resnet18.nothing": "Invalid pretrained tag",
        "./nowhere": "no such folder",
        str(tmp_path): "has no config.json",
        text_model: "is not a timm model",
    }.items():
        with pytest.raises(UsageError, match=message):
            ImageModel.named(name)
    assert not is_image_model(text_model)
    assert is_image_model(str(images.save_model(tmp_path / "vit")))


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.models.Beit(img_size=32, embed_dim=12, depth=1, num_heads=1, num_classes=2),
        lambda: timm.create_model("test_efficientnet", pad_type="same", num_classes=2),
    ],
    ids=["its qkv is never called", "peft cannot copy its convolutions"],
)
def test_every_default_adapter_gets_a_gradient(make):
    base = make()
    model = peft.get_peft_model(base, Lora(r=2, lora_alpha=2).config_for(BorrowedModule(base)))
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    gradients = [parameter.grad for name, parameter in model.named_parameters() if "lora_B" in name]
    assert gradients
    assert all(gradient is not None for gradient in gradients)


class Flattening(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.convolution, self.head, self.flatten = nn.Conv2d(3, 4, 3), nn.Linear(16, 2), flatten

    def forward(self, inputs):
        return self.head(self.flatten(self.convolution(inputs), (len(inputs), -1)))


def test_a_model_that_cannot_take_channels_last_fails_the_trial():
    assert channels_last.reason_against(Flattening(torch.Tensor.reshape), (3, 4, 4)) is None
    assert "view" in channels_last.reason_against(Flattening(torch.Tensor.view), (3, 4, 4))
