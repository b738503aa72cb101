"""The `mirrorflow` command, which starts and supervises workers. It needs no TensorFlow."""
