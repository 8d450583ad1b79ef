# Full fine-tuning of an 8B chat model with ZeRO-3, on eight 80 GB GPUs. A checkpoint takes about 100 GB.
#
# The model is too large for the machines that test this project, so this recipe has been run only with a tiny model in
# its place. The settings are common defaults and were not tuned. Check that the run fits in memory before you start it:
#
#   finetune plan --config recipes/chat-full-8b.yaml --devices 8 --device_memory 80GB
#   deepspeed finetune/clm.py --config recipes/chat-full-8b.yaml --train_file chats.jsonl \
#       --output_dir checkpoints/full --resume_from_checkpoint auto
model_name_or_path: Qwen/Qwen3-8B
deepspeed: zero3
max_length: 4096
validation_split_percentage: 2
global_batch_size: 128
learning_rate: 1e-5
num_train_epochs: 2
eval_steps: 200
save_total_limit: 2
