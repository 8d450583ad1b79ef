# QLoRA fine-tuning of an 8B chat model on one 24 GB GPU.
#
# The model is too large for the machines that test this project, so this recipe has been run only with a tiny model in
# its place. The settings are common defaults and were not tuned. Check that the run fits in memory before you start it:
#
#   finetune plan --config recipes/chat-qlora-8b.yaml --device_memory 24GB
#   finetune clm --config recipes/chat-qlora-8b.yaml --train_file chats.jsonl --output_dir checkpoints/qlora
model_name_or_path: Qwen/Qwen3-8B
max_length: 4096
validation_split_percentage: 2
use_peft: true
load_in_4bit: true
gradient_checkpointing: true
global_batch_size: 32
learning_rate: 2e-4
num_train_epochs: 2
eval_steps: 200
save_total_limit: 3
