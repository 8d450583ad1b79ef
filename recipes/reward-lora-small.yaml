# A reward model with LoRA, on a small chat model and your own preference pairs. It runs on a laptop's CPU.
#
# The settings are common defaults and were not tuned.
#
#   finetune reward --config recipes/reward-lora-small.yaml --train_file pairs.jsonl
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 1024
validation_split_percentage: 5
use_peft: true
center_rewards_coefficient: 0.01
global_batch_size: 16
learning_rate: 3e-4
num_train_epochs: 1
eval_steps: 50
