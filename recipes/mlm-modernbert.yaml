# Adapts ModernBERT-base to a field's own text, as the base of a later classify, tag or qa run. These settings are a
# starting point, and have not been measured.
#
#   finetune mlm --config recipes/mlm-modernbert.yaml --train_file corpus.txt
model_name_or_path: answerdotai/ModernBERT-base
max_length: 512
mlm_probability: 0.3
validation_split_percentage: 5
global_batch_size: 64
learning_rate: 5.0e-5
lr_scheduler_type: linear
warmup_ratio: 0.06
weight_decay: 0.01
num_train_epochs: 3
eval_strategy: epoch
