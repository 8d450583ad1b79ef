"""`finetune vision` from end to end, against plain PyTorch, timm, peft and scikit-learn."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import top_k_accuracy_score
from torch.nn.functional import cross_entropy

from tests.support import images
from tests.support.images import PLAIN, plain_training
from tests.support.layouts import deepspeed_config
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history


def vision(folder, ranks=1, layout="ddp", status=0, **flags):
    """Gives all that the job printed. The model, the images and the run lie in `folder` unless the flags differ."""
    usual = {"model_name_or_path": folder / "base", "data_dir": folder / "pictures", "output_dir": folder / "run"}
    if config := deepspeed_config(layout):
        usual["deepspeed"] = folder / f"{layout}.json"
        usual["deepspeed"].write_text(json.dumps(config))
    words = [word for name, value in (usual | {"bf16": False} | flags).items() for word in (f"--{name}", value)]
    statuses, output = run_command(ranks, "vision", *words)
    assert statuses == [status] * ranks
    return output


def results(run):
    return json.loads((run / "all_results.json").read_text())


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "flags"),
    [
        ("vit", 1, "ddp", {}),
        ("vit", 2, "ddp", {"per_device_train_batch_size": 1}),
        ("vit", 2, "zero1", {}),
        ("vit", 2, "zero2_offload", {}),
        ("vit", 2, "zero3", {"gradient_checkpointing": True}),
        ("resnet", 2, "zero2", {"freeze_batch_norm": True}),
    ],
)
def test_every_layout_matches_plain_pytorch_and_plain_timm_loads_the_result(name, ranks, layout, flags, tmp_path):
    model = images.load_model(images.save_model(tmp_path / "base", name, classes="abc"))
    examples = images.save_class_folders(tmp_path / "pictures")
    vision(tmp_path, ranks, layout, **PLAIN, **flags)
    assert_same_curve(history(tmp_path / "run"), plain_training(model, examples))
    result = images.load_model(tmp_path / "run")
    assert_same_weights(result.state_dict(), model.state_dict())
    torch.testing.assert_close(result(images.as_batch(examples, result)[0]), model(images.as_batch(examples, model)[0]))


@pytest.mark.parametrize(("ranks", "layout"), [(1, "ddp"), (2, "zero2"), (2, "zero3")])
def test_lora_matches_plain_peft(ranks, layout, tmp_path):
    """A run at learning rate 0 gives the adapter and the new head that the other run starts from."""

    def with_peft(run):
        base = images.load_model(tmp_path / "base")
        base.reset_classifier(3)
        return peft.PeftModel.from_pretrained(base, tmp_path / run, is_trainable=True).eval()

    images.save_model(tmp_path / "base")
    examples = images.save_class_folders(tmp_path / "pictures")
    flags = PLAIN | {"use_peft": True, "lora_r": 2, "lora_alpha": 4}
    vision(tmp_path, **flags | {"learning_rate": 0, "max_steps": 1, "output_dir": tmp_path / "start"})
    vision(tmp_path, ranks, layout, **flags)
    model = with_peft("start")
    assert_same_curve(history(tmp_path / "run"), plain_training(model, examples))
    assert_same_weights(*(peft.get_peft_model_state_dict(each) for each in (with_peft("run"), model)))


@pytest.mark.parametrize(
    ("ranks", "layout", "flags"), [(1, "ddp", {"use_peft": True}), (2, "ddp", {}), (2, "zero3", {})]
)
def test_a_run_with_batch_norm_and_augmentation_resumes_bit_for_bit(ranks, layout, flags, tmp_path):
    """It resumes in the middle of an epoch, with the images moved."""
    images.save_model(tmp_path / "base", "resnet")
    images.save_class_folders(tmp_path / "pictures")
    flags = flags | {"global_batch_size": 4, "max_steps": 5, "save_steps": 2, "learning_rate": 0.01}
    flags |= {"auto_augment": "rand-m9", "erase_probability": 0.5}
    vision(tmp_path, ranks, layout, **flags)
    moved = {"data_dir": shutil.move(tmp_path / "pictures", tmp_path / "moved")}
    resumed = {"resume_from_checkpoint": tmp_path / "run" / "checkpoint-2", "output_dir": tmp_path / "resumed"}
    vision(tmp_path, ranks, layout, **flags, **moved, **resumed)
    unbroken, again = (load_file(next((tmp_path / run).glob("*.safetensors"))) for run in ("run", "resumed"))
    assert_same_weights(again, unbroken, tolerance=0)
    assert history(tmp_path / "resumed") == history(tmp_path / "run")
    assert all(tensor.any() for name, tensor in unbroken.items() if name.endswith("running_mean"))
    assert any(name.endswith("running_mean") for name in unbroken)


def test_head_only_changes_nothing_but_the_head(tmp_path):
    before = load_file(images.save_model(tmp_path / "base", "resnet", classes="abc") / "model.safetensors")
    images.save_class_folders(tmp_path / "pictures")
    vision(tmp_path, head_only=True, learning_rate=0.01)
    after = load_file(tmp_path / "run" / "model.safetensors")
    assert {name for name in before if not before[name].equal(after[name])} == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3"])
def test_batch_norm_trains_in_bf16(layout, tmp_path):
    images.save_model(tmp_path / "base", "resnet")
    images.save_class_folders(tmp_path / "pictures")
    flags = {"max_steps": 1, "validation_file": tmp_path / "pictures"}
    vision(tmp_path, layout=layout, bf16=True, **flags)
    vision(tmp_path, output_dir=tmp_path / "fp32", **flags)
    for name in ("train_loss", "eval_loss"):
        assert results(tmp_path / "run")[name] == pytest.approx(results(tmp_path / "fp32")[name], rel=0.02)


def test_each_epoch_is_scored_as_scikit_learn_does_and_the_best_is_kept(tmp_path):
    images.save_model(tmp_path / "base")
    sets = {
        prefix: images.save_class_folders(tmp_path / "pictures" / split, "abcdefg", each=3, seed=seed)
        for seed, (prefix, split) in enumerate({"train": "train", "eval": "val", "test": "test"}.items())
    }
    flags = {"global_batch_size": 8, "num_train_epochs": 4, "learning_rate": 0.02, "image_size": 24}
    vision(tmp_path, 2, **flags)
    metrics, model = results(tmp_path / "run"), images.load_model(tmp_path / "run")
    assert (model.pretrained_cfg["label_names"], model.pretrained_cfg["input_size"]) == ([*"abcdefg"], (3, 24, 24))
    for prefix in ("eval", "test"):
        inputs, labels = images.as_batch(sets[prefix], model)
        logits = model(inputs).detach()
        assert metrics[f"{prefix}_samples"] == 21
        assert metrics[f"{prefix}_loss"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-5)
        for k, name in ((1, "accuracy"), (5, "top5_accuracy")):
            assert metrics[f"{prefix}_{name}"] == pytest.approx(top_k_accuracy_score(labels, logits, k=k))
    accuracies = {line["step"]: line["eval_accuracy"] for line in history(tmp_path / "run") if "eval_accuracy" in line}
    assert list(accuracies) == [3, 6, 9, 12]
    assert metrics["best_step"] == max(accuracies, key=accuracies.get) < 12
    assert metrics["eval_accuracy"] == max(accuracies.values())

    alone = {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "scores", "do_train": False}
    assert "--target_metric is missed" in vision(tmp_path, status=1, target_metric="accuracy=0.99", **alone)
    assert results(tmp_path / "scores")["test_loss"] == pytest.approx(metrics["test_loss"], rel=1e-5)


def test_labels_that_counted_from_1_keep_their_meaning_in_a_later_evaluation(tmp_path):
    images.save_model(tmp_path / "base")
    images.save_image(tmp_path / "pictures/a.png")
    for name, text in {"class": "x\ny\nz\n", "train": "a.png 1\na.png 2\na.png 3\n", "val": "a.png 1\n"}.items():
        (tmp_path / f"pictures/{name}.txt").write_text(text)
    vision(tmp_path, max_steps=1)
    vision(tmp_path, model_name_or_path=tmp_path / "run", output_dir=tmp_path / "scores", do_train=False)
    assert list(results(tmp_path / "scores")["eval_confusion_matrix"]) == ["x"]


def test_a_run_that_missed_its_target_is_judged_again_and_not_trained_again(tmp_path):
    images.save_model(tmp_path / "base")
    images.save_class_folders(tmp_path / "pictures")
    flags = {"max_steps": 1, "save_steps": 0, "test_file": tmp_path / "pictures", "resume_from_checkpoint": "auto"}
    vision(tmp_path, status=1, target_metric="loss=0", **flags)
    assert "nothing to do" in vision(tmp_path, target_metric="loss=9", **flags)
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "finished"


def test_an_adapter_folder_is_scored_as_its_run_scored_it(tmp_path):
    images.save_model(tmp_path / "base")
    images.save_class_folders(tmp_path / "pictures")
    vision(tmp_path, use_peft=True, image_size=24, learning_rate=0.01, test_file=tmp_path / "pictures")
    vision(tmp_path, model_name_or_path=tmp_path / "run", output_dir=tmp_path / "scores", do_train=False)
    assert results(tmp_path / "scores")["eval_loss"] == pytest.approx(results(tmp_path / "run")["test_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "broken.jpg: the file is not an image"),
        ({"skip_bad_rows": True, "auto_augment": "random"}, "--auto_augment random is not a policy"),
        ({"skip_bad_rows": True, "target_metric": "top5_accuracy=0.5"}, "--target_metric needs data to evaluate on"),
        ({"skip_bad_rows": True, "image_size": 4}, "--image_size 4 does not fit"),
        ({"head_only": True, "use_peft": True}, "--head_only and --use_peft"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_read(flags, message, tmp_path):
    (images.save_model(tmp_path / "base") / "model.safetensors").unlink()
    images.save_class_folders(tmp_path / "pictures")
    (tmp_path / "pictures" / "b" / "broken.jpg").touch()
    assert message in vision(tmp_path, status=2, **flags)
    assert not (tmp_path / "run").exists()


def test_the_sample_run_learns_the_shapes(tmp_path):
    statuses, output = run_command(1, "vision", "--output_dir", tmp_path, timeout=300)
    assert statuses == [0]
    assert "This is the sample run" in output
    assert results(tmp_path)["eval_accuracy"] > 0.8
