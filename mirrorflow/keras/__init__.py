"""The only code that knows Keras. `docs/keras.md` lists every hook."""
