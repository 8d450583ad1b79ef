# Extractive question answering with ModernBERT on SQuAD 2.0, in which some questions have no answer. It is meant for a
# GPU.
#
# The settings are common defaults and were not tuned.
#
#   finetune qa --config recipes/squad-modernbert.yaml --train_file train-v2.0.json --validation_file dev-v2.0.json
model_name_or_path: answerdotai/ModernBERT-base
max_length: 1024
doc_stride: 128
global_batch_size: 32
learning_rate: 5e-5
lr_scheduler_type: linear
num_train_epochs: 2
metric_for_best_model: f1
