"""`finetune predict`: a trained classifier or reward model on a user's rows."""
