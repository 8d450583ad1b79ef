"""The checks of one class. A check passes, raises `WrongResult`, or lets a run's `UsageError` through."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.models import classes, reference
from benchmarks.models.case import Case, logged_messages
from benchmarks.models.configs import PAD, default_config
from benchmarks.models.findings import Finding, Findings, NotComparable, WrongResult
from benchmarks.models.tiny import LABELS, word_tokenizer
from engines import Settings
from engines.data.dataset import as_data
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.classification.objective import Classification

TOLERANCE = 1e-4

_MIN_VALUES_FOR_STD = 32


def check_training(case: Case) -> Findings:
    """Train for two steps with the default flags, and return which fast paths the run took."""
    with logged_messages() as messages:
        run = case.fine_tune("trained")
    is_causal = not classes.is_classifier(case.class_name)
    if is_causal and reference.sees_later_tokens(reference.load(case.class_name, case.base)[0]):
        raise WrongResult("it sees later tokens, and was trained as a causal model")
    compare_run(case, run)
    is_packed = any(message.startswith("Training on") and ", packed:" in message for message in messages)
    return _fast_paths(case.class_name, messages, is_packed=is_packed)


def compare_run(case: Case, run: Path) -> None:
    """Check that a run's loss curve and weights are plain PyTorch's, and that it saved the base model's format."""
    expected = case.reference
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    for step, (ours, plain) in enumerate(zip(steps, expected.history, strict=True), start=1):
        for name, value in plain.items():
            _compare(f"step {step}'s {name}", ours[name], value)
    _compare_files(case.base, run)
    model, _ = reference.load(case.class_name, run)
    weights = model.state_dict()
    errors = {name: _distance(weights[name], tensor) for name, tensor in expected.after.items()}
    update = math.hypot(*(_distance(expected.before[name], tensor) for name, tensor in expected.after.items()))
    if not (error := math.hypot(*errors.values()) / update) <= TOLERANCE:
        buffers = (name for name, _ in model.named_buffers() if name in errors)
        statistics = {name for name in buffers if not torch.equal(expected.before[name], expected.after[name])}
        if math.hypot(*(errors[name] for name in errors.keys() - statistics)) / update <= TOLERANCE:
            raise NotComparable("its parameters agree, but its running statistics depend on the micro-batches")
        raise WrongResult(
            f"the update is off by {error:.1e} of its size, most in {max(errors, key=errors.__getitem__)}"
        )


def check_new_head(case: Case) -> None:
    """Check that a head that the base model lacks is initialised as `from_pretrained` initialises it."""
    headless = case.folder / "headless"
    reference.load(case.class_name, case.base)[0].base_model.save_pretrained(headless)
    word_tokenizer().save_pretrained(headless)
    run = case.fine_tune("head", model_name_or_path=headless, learning_rate=0, max_steps=1, packing="false")
    plain, report = reference.load(case.class_name, headless, num_labels=LABELS)
    ours, theirs = reference.load(case.class_name, run)[0].state_dict(), plain.state_dict()
    for name in sorted(report["missing_keys"]):
        if not _is_initialised_alike(ours[name], theirs[name]):
            raise WrongResult(f"the new {name} has {_spread(ours[name])}, and in transformers {_spread(theirs[name])}")


def check_lora(case: Case) -> None:
    """Check that every default adapter learns, and that plain peft loads them all and gets the run's loss."""
    run = case.fine_tune("lora", use_peft="true", max_steps=1, validation_file=case.data)
    saved = load_file(run / "adapter_model.safetensors")
    model = PeftModel.from_pretrained(reference.load(case.class_name, case.base)[0], run).eval()
    loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
    if differing := saved.keys() ^ loaded.keys():
        raise WrongResult(f"peft and the adapter's file differ in {len(differing)} tensors, such as {min(differing)}")
    if lost := [name for name, tensor in saved.items() if not torch.equal(tensor, loaded[name])]:
        raise WrongResult(f"peft did not load {len(lost)} of the adapter's tensors, such as {lost[0]}")
    # Whether some layers get a gradient depends on the inputs, as with the local attention in Longformer's last layer.
    excused = {
        f"base_model.model.{name.removesuffix('.weight')}.lora_B.weight" for name in case.reference.zero_gradients
    }
    if idle := [
        name for name, tensor in saved.items() if "lora_B" in name and not tensor.any() and name not in excused
    ]:
        raise WrongResult(f"{len(idle)} adapters got no gradient, such as {idle[0]}")
    with torch.no_grad():
        loss = reference.mean_loss(model, reference.examples_for(case.class_name)).item()
    _compare("the adapter's validation loss", json.loads((run / "all_results.json").read_bytes())["eval_loss"], loss)


def check_full_size(class_name: str, when_tiny: Findings) -> Findings | None:
    """Check that the default config, on the meta device, is allowed the same fast paths as the tiny one."""
    model_class = getattr(transformers, class_name)
    config = default_config(model_class.config_class)
    if hasattr(config, "is_decoder") and not classes.is_classifier(class_name):
        config.is_decoder = True
    if classes.is_classifier(class_name):
        config.num_labels = LABELS
        if getattr(config.get_text_config(), "pad_token_id", None) is None:
            config.get_text_config().pad_token_id = PAD
    try:
        with torch.device("meta"):
            model = model_class(config)
    except Exception as error:  # noqa: BLE001 - a failure of transformers, not of ds-finetune
        return {"full_size": Finding("untested", f"transformers cannot build its default config: {error!r:.200}")}
    data = as_data(reference.examples_for(class_name), "examples")
    objective = Classification(data) if classes.is_classifier(class_name) else CausalLM()
    with logged_messages() as messages:
        collator = objective.prepare(model, Settings(), torch.device("cpu"), has_collator=False)
    for flag, finding in _fast_paths(class_name, messages, is_packed=collator.packed).items():
        if finding.verdict == "no" and when_tiny[flag].verdict == "yes":
            raise WrongResult(f"--{flag} is lost at full size: {finding.cause}")
        if finding.verdict == "yes" and when_tiny[flag].verdict == "no":
            return {"full_size": Finding("untested", f"--{flag} is allowed only at full size")}
    return None


def _fast_paths(class_name: str, messages: Sequence[str], *, is_packed: bool) -> Findings:
    """Read from a run's log which fast paths it took. It must give a reason if it does not pack."""
    findings = {}
    for flag in ("packing",) if classes.is_classifier(class_name) else ("packing", "fused_loss"):
        causes = [message.partition(": ")[2] for message in messages if message.startswith(f"--{flag} is off")]
        findings[flag] = Finding("no", causes[0]) if causes else Finding("yes")
    if findings["packing"].verdict == "yes" and not is_packed:
        if not (alone := [message for message in messages if message.startswith("Each example runs")]):
            raise WrongResult("the run does not pack, and does not say why")
        findings["packing"] = Finding("no", alone[0].partition(": ")[2])
    return findings


def _compare(what: str, ours: float, plain: float) -> None:
    if not math.isclose(ours, plain, rel_tol=TOLERANCE):
        raise WrongResult(f"{what} is {ours:.6g}, and in plain PyTorch {plain:.6g}")


def _compare_files(base: Path, run: Path) -> None:
    if lost := [path.name for path in base.iterdir() if not (run / path.name).exists()]:
        raise WrongResult(f"the saved model lacks {', '.join(lost)}")
    given, saved = (json.loads((folder / "config.json").read_bytes()) for folder in (base, run))
    for key in ("architectures", "model_type"):
        if saved[key] != given[key]:
            raise WrongResult(f"it was {given[key]}, and is saved as {saved[key]}")
    given, saved = (
        {(name, tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
        for folder in (base, run)
    )
    if differing := given ^ saved:
        raise WrongResult(f"the saved model differs in {len(differing)} tensors, such as {min(differing)[0]}")


def _distance(first: Tensor, second: Tensor) -> float:
    return torch.dist(first.double(), second.double()).item() if not torch.equal(first, second) else 0.0


def _is_initialised_alike(ours: Tensor, theirs: Tensor) -> bool:
    if theirs.min() == theirs.max():
        return torch.equal(ours, theirs)
    if theirs.numel() < _MIN_VALUES_FOR_STD:
        return bool(ours.min() != ours.max())
    return bool(1 / 1.4 < ours.std() / theirs.std() < 1.4)


def _spread(tensor: Tensor) -> str:
    return f"mean {tensor.mean():.3f} and std {tensor.std():.3f}"
