"""What is predicted: the targets, the loss and the metric."""
