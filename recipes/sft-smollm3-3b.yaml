# Full fine-tuning of SmolLM3 3B on your own chats, on one 80 GB GPU. The learning rate stays at its peak and falls in
# the last 200 steps, so a checkpoint from before them can be trained further.
#
# It needs 65.2 GB on each GPU, as estimated by
# `finetune plan --config recipes/sft-smollm3-3b.yaml --device_memory 80GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   finetune clm --config recipes/sft-smollm3-3b.yaml --train_file chats.jsonl
model_name_or_path: HuggingFaceTB/SmolLM3-3B
max_length: 4096
validation_split_percentage: 2
gradient_checkpointing: true
global_batch_size: 64
learning_rate: 2e-5
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs:
  num_decay_steps: 200
  decay_type: linear
max_steps: 1000
eval_on_start: true
eval_steps: 0.1
save_steps: 0.2
save_total_limit: 2
