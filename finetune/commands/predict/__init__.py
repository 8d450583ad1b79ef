"""`finetune predict`: a trained classifier on a user's rows."""
