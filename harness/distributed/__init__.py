"""One training run over several processes, on torch.distributed."""
