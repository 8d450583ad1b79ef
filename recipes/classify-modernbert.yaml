# A text classifier from ModernBERT-base and your own labelled texts, on one 16 GB GPU that has bf16. The final model is
# the one of the best epoch.
#
# It needs 9.8 GB on each GPU, as estimated by
# `finetune plan classify --config recipes/classify-modernbert.yaml --device_memory 16GB`.
# The settings are common defaults and were not tuned. It has been run only with a tiny model in this one's place.
#
#   finetune classify --config recipes/classify-modernbert.yaml --train_file tickets.csv
model_name_or_path: answerdotai/ModernBERT-base
validation_split_percentage: 10
global_batch_size: 32
learning_rate: 5e-5
lr_scheduler_type: linear
warmup_ratio: 0.06
num_train_epochs: 3
eval_strategy: epoch
load_best_model_at_end: true
save_total_limit: 2
