"""Complete training steps, DeepSpeed included, on CUDA tensors that have shapes and no values. It needs no GPU."""
