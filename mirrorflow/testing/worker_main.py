"""The script of each worker of `run_on_workers`. It imports only what the function needs."""

import contextlib
import faulthandler
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    stack = os.open(folder / f"stack{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    sys.path[:], call = pickle.loads((folder / "call").read_bytes())
    try:
        fn, args, kwargs = pickle.loads(call)
        (folder / f"result{rank}").write_bytes(cloudpickle.dumps(fn(*args, **kwargs)))
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        note = f"Raised on worker {rank}:\n{traceback.format_exc()}"
        with contextlib.suppress(Exception):  # The caller then gets the output.
            (folder / f"error{rank}").write_bytes(cloudpickle.dumps(_portable(error, note)))
        raise


def _portable(error: BaseException, note: str) -> tuple[str | None, object]:
    """pytest's own exceptions cannot be pickled, and so go by the function that raises them."""
    for outcome in ("skip", "xfail", "fail") if "pytest" in sys.modules else ():
        if isinstance(error, getattr(sys.modules["pytest"], outcome).Exception):
            return outcome, f"{error}\n{note}" if outcome == "fail" else str(error)
    copy = pickle.loads(cloudpickle.dumps(error))
    copy.add_note(note)
    return None, copy


if __name__ == "__main__":
    main(Path(sys.argv[1]))
