# Fine-tuning of BERT-base on MRPC, GLUE's paraphrase task. It runs on a CPU, but slowly. The results of these settings
# are in docs/performance.md, under "Accuracy".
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
