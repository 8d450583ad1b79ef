"""What the cloud makes of the edge's first words, and what it refuses."""

import copy
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from engines.errors import UsageError
from engines.models.pretrained import Pretrained
from engines.models.source import ModelSource
from engines.settings import Settings, origin_of
from engines.split.halves import SplitPoint
from engines.split.protocol import SHARED_SETTINGS, release


def agreed_settings(own: Settings, hello: Mapping[str, Any]) -> Settings:
    """The edge's, but for the cloud's own folders, clocks and, if it chose one, precision."""
    if hello.get("release") != release():
        raise UsageError(f"the edge runs {hello.get('release')} and the cloud {release()}. Install one on both.")
    theirs = {name: hello["settings"][name] for name in SHARED_SETTINGS}
    if origin_of(own, "bf16"):
        theirs["bf16"] = own.bf16
    resume = "auto" if hello["resumes"] and own.output_dir is not None else None
    return dataclasses.replace(own, **theirs, resume_from_checkpoint=resume, save_total_limit=None)


def agreed_source(config: Any, source_of: Callable[[Any], Pretrained], hello: Mapping[str, Any]) -> ModelSource:
    # Sizes first: with other ones, the edge's division may not even fit this model.
    check_same_model(hello["model"], {f"the model's {key}": value for key, value in config.to_dict().items()})
    config, split_point = copy.deepcopy(config), SplitPoint(**hello["division"])
    config.num_labels, config.problem_type = hello["terms"]["classes"], hello["problem_type"]
    split_point.check(config)
    source = split_point.applied_to(source_of(config))
    if hello["adapter"] is None:
        return source
    # peft takes seconds to import, and only its users should wait for that.
    from engines.models.adapters.lora import Lora
    from engines.models.adapters.source import Adapted

    return Adapted(source, Lora(**hello["adapter"]), hello["bits"])


def check_same_model(theirs: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for key, value in json.loads(json.dumps(own)).items():
        if theirs.get(key, value) != value:
            is_digest = isinstance(value, str) and len(value) == 32
            values = "" if is_digest else f", {theirs[key]} on the edge and {value} on the cloud"
            raise UsageError(
                f"the two sides have different models: they differ in {key}{values}. "
                "Give both the same --model_name_or_path and --model_revision, or copies of one folder."
            )
