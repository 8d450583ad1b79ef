"""`finetune convert`: from a config of Axolotl, LLaMA-Factory, TRL or the alignment handbook to one for a job."""
