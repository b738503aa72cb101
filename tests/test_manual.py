"""The manual's code runs, its links lead somewhere, and it names the whole interface."""

import re
import shlex
import shutil

import pytest

import mirrorflow
from mirrorflow import versions
from mirrorflow.doctor.job import VARIABLES
from mirrorflow.launch import options
from tests import manual
from tests.hardware import ON_GPUS
from tests.jobs import RUN
from tests.manual import PAGES, ROOT, blocks
from tests.support import python

#: The tests of `tests/workers` and `tests/parameter_server` run the first two in their jobs.
ELSEWHERE = {"several-machines.md", "parameter-servers.md", "testing.md"}


def test_the_python_of_each_page_runs():
    pages = sorted(page for page in PAGES.keys() - ELSEWHERE if blocks(page, "python"))
    assert re.findall(r"Ran (\S+)", python("-m", manual.__name__, *pages)) == pages


@pytest.mark.sampled(0)
def test_the_testing_page_passes_as_a_users_project(tmp_path):
    conftest, *tests = blocks("testing.md", "python")
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_page.py").write_text("\n".join(tests))
    command = ["-m", "pytest", "-v", "--import-mode=importlib", tmp_path]
    output = python(*command)
    strategies = ["default", "one_device", "mirrored", *["mirrored_gpus"] * ON_GPUS]
    assert f"{len(strategies) + 1} passed" in output, output
    assert re.findall(r"once\[(\w+)\] PASSED", output) == strategies


@pytest.mark.sampled(0)
def test_the_readmes_example_says_that_it_has_two_replicas():
    assert "Replicas: 2" in python("-c", blocks("README.md", "python")[0])


@pytest.mark.cpus_only
@pytest.mark.sampled(0)
def test_the_tutorial_prints_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(blocks("tutorial.md", "python")[0])
    alone = python("train.py")
    shutil.rmtree("checkpoints")
    together = python(*RUN[1:], "-n", 2, "train.py")
    assert "Replicas: 2" in alone
    assert together.count("Replicas: 4") == 2
    (accuracy,) = re.findall(r"Accuracy: \S+", alone)
    assert together.count(accuracy) == 2
    assert (tmp_path / "digits.keras").exists()


def test_installing_adds_no_pytest_plugin(pytestconfig):
    loaded = [name for name, _ in pytestconfig.pluginmanager.list_name_plugin()]
    assert not [name for name in loaded if name.startswith("mirrorflow")]


@pytest.mark.parametrize("page", PAGES)
def test_the_launchers_command_lines_are_accepted(page, tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    inline = re.findall(r"`(mirrorflow run -[^`]+)`", PAGES[page].read_text())
    for line in [*"".join(blocks(page, "sh")).splitlines(), *inline]:
        if line.startswith("mirrorflow run"):
            assert options.parse(shlex.split(line, comments=True)[1:]).workers > 1


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, (target, anchor)


def test_the_api_page_names_everything():
    named = {*re.findall(r"\w+", PAGES["api.md"].read_text())}
    lines = (ROOT / "tests/api.txt").read_text()
    exported = re.findall(r"(?m)^mirrorflow(?:\.[a-z_1]+)*?\.(\w+)(?:[( ].*)?$", lines)
    internal = "ATTEMPT", "ELASTIC", "LAUNCHER_FD", "NO_MPI", "RUN", "STATE_DIR"
    from_the_launcher = {f"MIRRORFLOW_{name}" for name in internal}
    assert {*exported, *mirrorflow.__all__, *VARIABLES} - named == from_the_launcher


@pytest.mark.parametrize("name", versions.TESTED)
def test_the_readme_gives_the_tested_releases(name):
    releases = dict.fromkeys(".".join(map(str, one)) for one in versions.TESTED[name])
    assert f"{name} {' to '.join(releases)}" in PAGES["README.md"].read_text()
