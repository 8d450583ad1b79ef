"""The classes that the sweep covers, from the tables of transformers' Auto classes."""

from transformers.models.auto import modeling_auto

CAUSAL_LM, IMAGE_TEXT_TO_TEXT, CLASSIFIER = "causal-lm", "image-text-to-text", "sequence-classification"

CLASS_NAMES: dict[str, dict[str, str]] = {
    CAUSAL_LM: dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    IMAGE_TEXT_TO_TEXT: dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    CLASSIFIER: dict(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
}
"""By kind and model type. Several types may share a class, and a class may be of two kinds."""

MOST_USED = (
    *("LlamaForCausalLM", "Llama4ForConditionalGeneration", "GPT2LMHeadModel", "GptOssForCausalLM"),
    *("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    *("Qwen3VLForConditionalGeneration", "Qwen3_5ForConditionalGeneration"),
    *("Gemma2ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma4ForConditionalGeneration"),
    *("MistralForCausalLM", "MixtralForCausalLM", "Mistral3ForConditionalGeneration"),
    *("Phi3ForCausalLM", "DeepseekV3ForCausalLM", "GraniteMoeHybridForCausalLM"),
    *("BertForSequenceClassification", "ModernBertForSequenceClassification"),
)
"""The test suite trains these too."""


def is_of_kind(class_name: str, kind: str) -> bool:
    return class_name in CLASS_NAMES[kind].values()


def classes_named(word: str) -> list[str]:
    """Return the classes that match a kind, a model type or a class name."""
    found = [
        class_name
        for kind, names in CLASS_NAMES.items()
        for model_type, class_name in names.items()
        if word in (kind, model_type, class_name)
    ]
    return list(dict.fromkeys(found))


def all_classes() -> list[str]:
    """Return every class once, the most used first."""
    return list(dict.fromkeys([*MOST_USED, *(name for names in CLASS_NAMES.values() for name in names.values())]))


def is_classifier(class_name: str) -> bool:
    return is_of_kind(class_name, CLASSIFIER)
