# LoRA fine-tuning of Qwen3 4B on your own chats, on one 24 GB GPU. NEFTune's noise counters overfitting on a small data
# set.
#
# It needs 11.9 GB on each GPU, as estimated by
# `finetune plan --config recipes/lora-qwen3-4b.yaml --device_memory 24GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   finetune clm --config recipes/lora-qwen3-4b.yaml --train_file chats.jsonl
model_name_or_path: Qwen/Qwen3-4B
max_length: 4096
validation_split_percentage: 5
use_peft: true
gradient_checkpointing: true
neftune_noise_alpha: 5
global_batch_size: 16
learning_rate: 2e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
num_train_epochs: 2
eval_on_start: true
eval_steps: 0.1
save_total_limit: 3
