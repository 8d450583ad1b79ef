"""`finetune predict`: a trained model on a user's rows."""
