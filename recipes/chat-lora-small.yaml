# LoRA fine-tuning of a small chat model on your own chats. It runs on a laptop's CPU.
#
#   finetune clm --config recipes/chat-lora-small.yaml --train_file chats.jsonl
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 1024
validation_split_percentage: 5
use_peft: true
global_batch_size: 8
learning_rate: 5e-4
num_train_epochs: 2
eval_strategy: epoch
