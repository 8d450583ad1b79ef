# DPO with LoRA on a small chat model and your own preference pairs. It runs on a laptop's CPU.
#
# The settings are common defaults and were not tuned. Adapters need a higher learning rate than the job's default.
#
#   finetune dpo --config recipes/dpo-lora-small.yaml --train_file pairs.jsonl
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 1024
validation_split_percentage: 5
use_peft: true
loss_type: sigmoid
beta: 0.1
global_batch_size: 16
learning_rate: 2e-5
num_train_epochs: 1
eval_steps: 50
