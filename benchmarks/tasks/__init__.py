"""Speed and scores of the tag, qa, mlm and seq2seq jobs, against transformers' Trainer."""
