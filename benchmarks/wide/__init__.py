"""Every command and every method, on graphs of other shapes than those that were tuned on."""
