"""Next-token prediction, with packed documents and an output layer fused with the loss."""
