"""The plot functions. Each takes `ax`, `labels` and `colours`, and returns its axes."""
