# LoRA fine-tuning on a mixture: mostly your own chats, with general chats and some plain text against forgetting.
# Each source holds out 5% of its examples, and gets a validation loss of its own.
#
#   finetune clm --config recipes/chat-mixture.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - train_file: chats.jsonl
    weight: 6
  - train_file: general/*.parquet
    max_train_samples: 20000
    weight: 3
  - train_file: manual.txt
    weight: 1
max_length: 1024
validation_split_percentage: 5
metric_for_best_model: eval_chats_loss
use_peft: true
global_batch_size: 8
learning_rate: 5e-4
max_steps: 500
eval_steps: 100
