# DPO of all weights of Llama 3.1 8B on your own preference pairs, on eight 80 GB GPUs. The reference is scored before
# training, so it takes no memory. The model is gated: accept its licence on the Hub, and run `hf auth login`.
#
# It needs 39.9 GB on each GPU, as estimated by
# `finetune plan dpo --config recipes/dpo-llama3.1-8b.yaml --devices 8 --device_memory 80GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   deepspeed finetune/dpo.py --config recipes/dpo-llama3.1-8b.yaml --train_file pairs.jsonl
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
deepspeed: zero2
max_length: 4096
validation_split_percentage: 2
gradient_checkpointing: true
loss_type: sigmoid
beta: 0.1
global_batch_size: 128
learning_rate: 5e-7
warmup_ratio: 0.1
num_train_epochs: 1
eval_steps: 0.1
save_total_limit: 2
