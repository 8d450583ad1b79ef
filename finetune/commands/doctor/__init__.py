"""`finetune doctor`: what makes an install fail, and how to mend it."""
