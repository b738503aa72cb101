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
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    sys.path[:], call = pickle.loads((folder / "call").read_bytes())
    try:
        fn, args, kwargs = pickle.loads(call)
        (folder / f"result{rank}").write_bytes(cloudpickle.dumps(fn(*args, **kwargs)))
    except BaseException as error:
        note = f"Raised on worker {rank}:\n{traceback.format_exc()}"
        with contextlib.suppress(Exception):  # The caller then gets the output.
            if not isinstance(error, SystemExit | KeyboardInterrupt):
                copy = pickle.loads(cloudpickle.dumps(error))
                copy.add_note(note)
                (folder / f"error{rank}").write_bytes(cloudpickle.dumps(copy))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
