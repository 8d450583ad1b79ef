# Named entity recognition with ModernBERT, on CoNLL files or on texts with spans. It is meant for a GPU.
#
# The settings are common defaults and were not tuned.
#
#   finetune tag --config recipes/entities-modernbert.yaml --train_file train.conll --validation_file dev.conll
model_name_or_path: answerdotai/ModernBERT-base
max_length: 1024
global_batch_size: 32
learning_rate: 8e-5
lr_scheduler_type: linear
num_train_epochs: 5
metric_for_best_model: f1
load_best_model_at_end: true
