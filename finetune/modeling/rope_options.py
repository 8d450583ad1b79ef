"""The flags that extend a model's context."""

from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.nesting import load_json

ORIGINAL_POSITIONS = "original_max_position_embeddings"
SCALING_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": (
        *("factor", ORIGINAL_POSITIONS, "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": ("factor", ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"),
}
"""The parameters of each type of scaling, by transformers' names."""

_EXAMPLE = '{"rope_type": "yarn", "factor": 4}'


@dataclass(frozen=True, kw_only=True)
class RopeOptions:
    rope_scaling: str | None = option(
        None,
        "Scale RoPE, to allow a max_length past the model's positions: linear, dynamic, yarn or llama3, with the "
        f"factor that max_length needs. Or JSON, as in config.json: {_EXAMPLE}.",
        group="model",
    )
    rope_theta: float | None = option(
        None, "A new base for RoPE. It also allows a max_length past the model's positions.", group="model", above=1
    )

    def __post_init__(self) -> None:
        check_options(self)
        self.parameters()

    @property
    def flag(self) -> str:
        """The flag that errors blame."""
        return "--rope_theta" if self.rope_scaling is None else "--rope_scaling"

    def parameters(self) -> dict[str, Any]:
        """Return what the flags set, by its keys in a config's `rope_parameters`."""
        given = {} if self.rope_scaling is None else _parsed(self.rope_scaling)
        if self.rope_theta is not None and given.setdefault("rope_theta", self.rope_theta) != self.rope_theta:
            raise UsageError("--rope_theta and the rope_theta in --rope_scaling differ. Leave one of them out.")
        return given


def _parsed(text: str) -> dict[str, Any]:
    if text in SCALING_KEYS:
        return {"rope_type": text}
    try:
        given = load_json(text.encode())
    except ValueError:
        given = None
    types = ", ".join(SCALING_KEYS)
    if not isinstance(given, dict):
        raise UsageError(f"--rope_scaling must be one of {types}, or JSON such as '{_EXAMPLE}', not {text!r:.200}.")
    # Older configs and recipes say "type".
    named = {str(given.pop(key)) for key in ("rope_type", "type") if key in given}
    if len(named) != 1 or (rope_type := named.pop()) not in SCALING_KEYS:
        raise UsageError(f'--rope_scaling needs one "rope_type", of {types}. It is {text!r:.200}.')
    known = (*SCALING_KEYS[rope_type], "rope_theta")
    if unknown := [key for key in given if key not in known]:
        raise UsageError(f"--rope_scaling: {rope_type} has no {unknown[0]!r:.200}, only {', '.join(known)}.")
    return {"rope_type": rope_type} | {key: _checked(key, value) for key, value in given.items() if value is not None}


def _checked(key: str, value: Any) -> Any:
    is_number = type(value) in (int, float) and abs(value) < 1e30
    if key == "truncate":
        is_valid, expected = isinstance(value, bool), "true or false"
    elif key == ORIGINAL_POSITIONS:
        is_valid, expected = is_number and isinstance(value, int) and value > 0, "a whole number above 0"
    elif key == "factor":
        is_valid, expected = is_number and value >= 1, "a number of at least 1"
    else:
        least = 1 if key == "rope_theta" else 0
        is_valid, expected = is_number and value > least, f"a number above {least}"
    if not is_valid:
        raise UsageError(f"--rope_scaling: {key} must be {expected}, not {value!r:.200}.")
    return value if key in ("truncate", ORIGINAL_POSITIONS) else float(value)
