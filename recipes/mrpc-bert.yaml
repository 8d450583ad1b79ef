# BERT-base on GLUE's paraphrases, with the settings whose scores are in docs/classify.md. It runs on a CPU, slowly.
#
#   finetune classify --config recipes/mrpc-bert.yaml
model_name_or_path: google-bert/bert-base-uncased
task_name: mrpc
max_length: 128
global_batch_size: 16
learning_rate: 2.4e-5
lr_scheduler_type: linear
warmup_ratio: 0.03
num_train_epochs: 3
