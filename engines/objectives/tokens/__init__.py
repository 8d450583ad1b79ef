"""What objectives with outputs for each token share: tagging, question answering and masked language modelling."""
