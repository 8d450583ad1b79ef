# An 8B chat model on one GPU of 24 GB, with QLoRA.
#
# Too large for the machines that test this project: it has been run only with a tiny model in this one's place, and
# its settings are the usual ones, not the outcome of a search. Ask first whether it fits:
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
