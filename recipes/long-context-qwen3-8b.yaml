# LoRA fine-tuning of Qwen3 8B on chats or documents of up to 131,072 tokens, on one 80 GB GPU. YaRN extends the context
# from the 32,768 tokens that the model was trained on. The blocks' inputs wait in host memory.
#
# It needs 34.7 GB on each GPU, as estimated by
# `finetune plan --config recipes/long-context-qwen3-8b.yaml --device_memory 80GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   finetune clm --config recipes/long-context-qwen3-8b.yaml --train_file long.jsonl
model_name_or_path: Qwen/Qwen3-8B
max_length: 131072
rope_scaling:
  rope_type: yarn
  factor: 4.0
  original_max_position_embeddings: 32768
validation_split_percentage: 2
use_peft: true
offload_activations: true
global_batch_size: 8
learning_rate: 1e-4
num_train_epochs: 1
eval_steps: 0.25
save_total_limit: 3
