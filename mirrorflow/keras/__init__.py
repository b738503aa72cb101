"""The only code that knows Keras. `docs/architecture.md` lists every hook."""

from mirrorflow.keras.resume import Resume

__all__ = ["Resume"]
