"""The manifest's command and environment, in a network namespace for each pod."""

import re
import sys
from pathlib import Path

import yaml

from tests.launch.namespaces import two_hosts
from tests.launch.support import ALL_REDUCE, PRELUDE, wait_until
from tests.support import ROOT

SERVICE, POLICY, JOB = yaml.safe_load_all((ROOT / "examples/clusters/kubernetes.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
# `ip netns exec` has given it its own mounts.
WITH_HOSTS = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']


def environment_of(index):
    def value(entry):
        match entry:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {INDEX: str(index)}[path]
            case {"valueFrom": {"secretKeyRef": _}}:
                return "swordfish"
        return entry["value"]

    return {entry["name"]: value(entry) for entry in CONTAINER["env"]}


def test_its_parts_agree():
    labels = {"job-name": JOB["metadata"]["name"]}
    assert SERVICE["spec"]["selector"] == POLICY["spec"]["podSelector"]["matchLabels"] == labels
    assert SERVICE["metadata"]["name"] == POD["subdomain"]
    assert f"--nnodes={JOB['spec']['completions']}" in CONTAINER["command"]
    assert JOB["spec"]["parallelism"] == JOB["spec"]["completions"]
    assert (ROOT / CONTAINER["args"][0]).exists()


def test_pods_meet_though_their_names_come_late(start, tmp_path):
    hosts_file, jobs = tmp_path / "hosts", []
    hosts_file.write_text("127.0.0.1 localhost\n")
    with two_hosts() as hosts:
        for index, host in enumerate(hosts):
            environment = environment_of(index)
            program, *flags = (
                re.sub(r"\$\((\w+)\)", lambda name, given=environment: given[name[1]], word)
                for word in CONTAINER["command"]
            )
            command = [
                *host.prefix,
                *WITH_HOSTS,
                hosts_file,
                Path(sys.executable).with_name(program),
            ]
            jobs.append(start(ALL_REDUCE, [*command, *flags], PRELUDE, **environment))
        wait_until(lambda: all("of --coordinator to resolve" in job.output for job in jobs))
        with hosts_file.open("a") as names:
            names.write(f"{hosts[0].address} {JOB['metadata']['name']}-0.{POD['subdomain']}\n")
        (first, output), (second, rest) = (job() for job in jobs)
    assert first == second == 0, output + rest
    assert (output + rest).count("of 4, 2 here, sum {10.0}") == 4
