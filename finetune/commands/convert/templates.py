"""Chat templates, for the names that other tools give theirs."""

from finetune.commands.convert.conversion import Conversion

_ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)


def _template(start: str, *, system: str, user: str, opening: str, answer: str) -> str:
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'system' %}}{system}"
        f"{{% elif m.role == 'assistant' %}}{opening}{answer}{{% else %}}{user}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def _llama3_header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_LLAMA3_TEXT = "{{ m.content | trim }}<|eot_id|>"

LLAMA_FACTORY_ALPACA = _template(
    f"{{% if messages[0].role != 'system' %}}{_ALPACA_PREAMBLE}\n\n{{% endif %}}",
    system="{{ m.content }}",
    user="### Instruction:\n{{ m.content }}\n\n",
    opening="### Response:\n",
    answer="{{ m.content + eos_token }}{{ '' if loop.last else '\\n\\n' }}",
)

LLAMA_FACTORY_DEFAULT = _template(
    "",
    system="System: {{ m.content + eos_token }}\n",
    user="Human: {{ m.content + eos_token }}\n",
    opening="Assistant:",
    answer="{{ m.content + eos_token }}\n",
)

LLAMA3 = _template(
    "{{ bos_token or '' }}",
    system=_llama3_header("system") + _LLAMA3_TEXT,
    user=_llama3_header("{{ m.role }}") + _LLAMA3_TEXT,
    opening=_llama3_header("assistant"),
    answer=_LLAMA3_TEXT,
)
"""Llama 3's base models have no template, and those of its later chat models add the date."""


def with_system_message(template: str) -> str:
    """Give a chat that has no system message an empty one, if the template has a place for it."""
    if "system" not in template and "<|im_start|>" not in template:
        return template
    insertion = "{% set messages = [{'role': 'system', 'content': ''}] + messages %}"
    return f"{{% if messages[0].role != 'system' %}}{insertion}{{% endif %}}{template}"


def use_own_template(conversion: Conversion, key: str, name: str) -> None:
    """`model` is an error for a model with no template, where the default would train on another format."""
    conversion.set("chat_template", "model", f"for {name}", key=key)
    conversion.differences[key] = (
        f"The model's own template stands in for {name}, and may add another system prompt or reasoning tags. If the "
        "model has none, or another family's, set chat_template to a Jinja file."
    )
