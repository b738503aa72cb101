"""The only code that knows Keras. `docs/architecture.md` lists every hook."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Resume", "explain"]
_MODULES = {"Resume": "resume.callback", "explain": "fit.explaining"}

if TYPE_CHECKING:
    from mirrorflow.keras.fit.explaining import explain
    from mirrorflow.keras.resume.callback import Resume
else:
    # Every scope loads this package, also where Keras cannot be imported.
    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'mirrorflow.keras' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
