"""`mirrorflow doctor`: what is installed and set, and whether workers and GPUs work."""
