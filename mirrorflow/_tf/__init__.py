"""The bridge: the only code that uses TensorFlow's private modules, attributes and hooks."""
