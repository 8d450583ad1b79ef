"""The `finetune` commands that do not train."""
