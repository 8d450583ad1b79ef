# QLoRA fine-tuning of Gemma 3 12B on your own chats, on one 24 GB GPU. The vision tower stays frozen. The model is
# gated: accept its licence on the Hub, and run `hf auth login`.
#
# It needs 14.0 GB on each GPU, as estimated by
# `finetune plan --config recipes/qlora-gemma3-12b.yaml --device_memory 24GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   finetune clm --config recipes/qlora-gemma3-12b.yaml --train_file chats.jsonl
model_name_or_path: google/gemma-3-12b-it
max_length: 4096
validation_split_percentage: 5
use_peft: true
load_in_4bit: true
gradient_checkpointing: true
global_batch_size: 16
learning_rate: 2e-4
num_train_epochs: 2
eval_steps: 0.1
save_total_limit: 3
