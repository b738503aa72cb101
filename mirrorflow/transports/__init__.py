"""The engines that carry bytes and sums between processes."""
