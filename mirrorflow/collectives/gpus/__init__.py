"""Collectives between the GPUs of several workers, through NCCL."""
