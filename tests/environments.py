"""Runs mirrorflow in new virtual environments outside the checkout.

`python -m tests.environments matrix [ROW ...]` runs the tests on each row of `MATRIX`.
`python -m tests.environments install [SOURCE ...]` installs from each of `SOURCES`, and trains.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mirrorflow.versions import TESTED

ROOT = Path(__file__).parent.parent
OLDEST, NEWEST = (
    {name: ".".join(map(str, releases[end])) for name, releases in TESTED.items()} for end in (0, 1)
)
#: Python, TensorFlow's package and release, and Keras's release. Every other dependency is the
#: newest that there is, but in the row "oldest" it is the oldest that `setup.py` allows.
MATRIX = {
    "oldest": (OLDEST["Python"], "tensorflow", f"{OLDEST['TensorFlow']}.0", f"{OLDEST['Keras']}.0"),
    "cpu": ("3.13", "tensorflow-cpu", "2.21.*", "3.14.*"),
    "newest": (NEWEST["Python"], "tensorflow", f"{NEWEST['TensorFlow']}.*", f"{NEWEST['Keras']}.*"),
}
#: The row "cpu" runs these again with each Keras that is in no row.
KERAS_TESTS = ("tests/keras", "tests/checkpoint", "tests/workers/test_writers.py")
SOURCES = ("wheel", "sdist", "git")
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd, capture=False):
    print("+", *command, flush=True)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if capture else {}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=CLEAN, text=True, **streams)
    if done.returncode:
        sys.exit(f"{done.stdout or ''}That exited with {done.returncode}.")
    return done.stdout


class Environment:
    def __init__(self, folder, python):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(python, "-m", "venv", self.bin.parent, cwd=folder)

    def install(self, *arguments):
        run(self.bin / "pip", "install", *arguments, cwd=self.folder, capture=True)


def requirements(listed, *, oldest):
    """From the package's metadata: what the tests need, but for what a row names itself."""
    for line in listed:
        wanted, _, marker = (part.strip() for part in line.partition(";"))
        name = re.match(r"[\w.-]+", wanted)[0]
        extra = re.fullmatch(r"""extra == ["'](.+)["']""", marker)
        if name in ("tensorflow", "keras", "tf_keras", "tf-keras"):
            continue
        if extra and extra[1] not in ("test", "etcd"):
            continue
        bound = re.search(r">=([\d.]+)", wanted)
        if not (bound or extra):
            sys.exit(f"Expected a lower bound on {name} in setup.py, found none. Add one.")
        wanted = f"{name}=={bound[1]}" if oldest and bound else wanted
        yield f"{wanted}; {marker}" if marker and not extra else wanted


def keras_in_no_row():
    (major, first), (_, last) = TESTED["Keras"]
    in_rows = {keras.rpartition(".")[0] for *_, keras in MATRIX.values()}
    return [one for minor in range(first, last + 1) if (one := f"{major}.{minor}") not in in_rows]


def environment_for(folder, row):
    python, package, tensorflow, keras = MATRIX[row]
    if not shutil.which(f"python{python}"):
        sys.exit(f"Expected python{python} on PATH for the row {row!r}, found none. Install it.")
    environment = Environment(folder, f"python{python}")
    # With their dependencies, these two would bring `tensorflow` beside `tensorflow-cpu`.
    environment.install("--no-deps", f"tf_keras=={tensorflow.rpartition('.')[0]}.*", "-e", ROOT)
    listing = "from importlib.metadata import requires; print(*requires('mirrorflow'), sep='\\n')"
    listed = run(environment.bin / "python", "-c", listing, cwd=folder, capture=True)
    others = requirements(listed.splitlines(), oldest=row == "oldest")
    environment.install(f"{package}=={tensorflow}", f"keras=={keras}", *others)
    return environment


def run_tests(folder, row):
    environment = environment_for(folder, row)

    def passes(*command):
        print("+", *command, flush=True)
        return not subprocess.run(command, cwd=ROOT, env=CLEAN).returncode

    if MATRIX[row][1] == "tensorflow":  # The other has no GPU kernels.
        (environment.bin.parent / ".installed").touch()
        return {row: passes("make", "test", f"VENV={environment.bin.parent}", "ARGS=--quiet")}
    flags = ["--numprocesses=3", "--dist=loadgroup", "--quiet"]
    pytest = [environment.bin / "python", "-m", "pytest", *flags]
    run(environment.bin / "python", "-m", "compileall", "-q", "mirrorflow", "tests", cwd=ROOT)
    results = {row: passes(*pytest)}
    for keras in keras_in_no_row():
        environment.install(f"keras=={keras}.*")
        results[f"{row}, with Keras {keras}"] = passes(*pytest, *KERAS_TESTS)
    return results


def built(environment, source):
    """As a URL. It is made from the last commit, as a user would get it."""
    if source == "git":
        # After a package's name, older releases of pip want a host.
        return f"git+{ROOT.as_uri().replace('://', '://localhost')}"
    folder = environment.folder
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(environment.bin / "pip", "install", "--target=tools", "build", cwd=folder, capture=True)
    build = ["-m", "build", f"--{source}", "--outdir", folder / "dist", folder / "clone"]
    run(environment.bin / "python", *build, cwd=folder / "tools", capture=True)
    shutil.rmtree(folder / "clone")
    (archive,) = (folder / "dist").iterdir()
    return archive.as_uri()


def install_and_train(folder, source):
    environment = Environment(folder, sys.executable)
    url = built(environment, source)
    shutil.copytree(ROOT / "examples", folder / "examples")
    text = ["examples/language_model.py", f"--text={ROOT / 'README.md'}", "--width=8", "--epochs=1"]
    digits = ["examples/train_keras.py", "--epochs=2"]
    for extras, script, signs in (
        ("", text, ["the mpi transport", "Replicas: 2"]),
        ("[examples]", digits, ["the mpi transport", "of each of 2 workers"]),
    ):
        environment.install(f"mirrorflow{extras} @ {url}")
        command = environment.bin / "mirrorflow"
        output = run(command, "run", "-n", 2, *script, cwd=folder, capture=True)
        if not all(sign in output for sign in signs):
            sys.exit(f"Expected {signs} in the output, received:\n{output}")
        run(command, "doctor", cwd=folder)
    return {source: True}


def main(kind="", *chosen):
    kinds = {"matrix": (run_tests, [*MATRIX]), "install": (install_and_train, SOURCES)}
    if kind not in kinds or not {*chosen} <= {*kinds[kind][1]}:
        sys.exit(__doc__)
    check, cases = kinds[kind]
    results = {}
    for case in chosen or cases:  # A run is long, so it goes on after a failed test.
        with tempfile.TemporaryDirectory(prefix="mirrorflow-") as folder:
            results |= check(Path(folder), case)
    for name, has_passed in results.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
