# Full fine-tuning of flan-t5-base to summarise. It keeps the epoch with the best ROUGE-L on held-out rows, which needs
# the `generation` extra. The rows have "text" and "summary", or other columns that docs/seq2seq.md lists.
#
#   finetune seq2seq --config recipes/summaries-flan-t5.yaml --train_file articles.jsonl
model_name_or_path: google/flan-t5-base
source_prefix: "summarize: "
max_source_length: 1024
max_target_length: 128
validation_split_percentage: 5
max_eval_samples: 500
global_batch_size: 32
learning_rate: 3.0e-4
num_train_epochs: 3
eval_strategy: epoch
predict_with_generate: true
metric_for_best_model: rougeL
