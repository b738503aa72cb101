"""The `mirrorflow` command."""

import importlib
import sys


def main() -> int:
    # Imported late, since the doctor needs TensorFlow and the launcher must start without it.
    is_doctor = sys.argv[1:2] == ["doctor"]
    command = importlib.import_module(f"mirrorflow.{'doctor' if is_doctor else 'launch'}.cli")
    code: int = command.main(sys.argv[2:] if is_doctor else sys.argv[1:])
    return code


if __name__ == "__main__":
    sys.exit(main())
