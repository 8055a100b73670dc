import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvcluster import Config
from kvcluster._metrics.definitions import METRICS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "dashboards"


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_dashboards(*arguments):
    return subprocess.run([sys.executable, "-m", "kvcluster", "dashboards", *arguments], capture_output=True, text=True)


def test_the_dashboards_are_what_grafanas_sdk_builds():
    pytest.importorskip("grafana_foundation_sdk", reason="it comes with the dev extra")
    built = runpy.run_path(str(ROOT / "scripts" / "build_dashboards.py"))["build"]()
    assert built == {path.name: path.read_text() for path in (FOLDER / "grafana" / "dashboards").iterdir()}
    for dashboard in map(json.loads, built.values()):
        variables = {variable["name"] for variable in dashboard["templating"]["list"]}
        assert set(re.findall(r"\$\{?([a-z]\w+)", json.dumps(dashboard))) == variables
        for panel in dashboard["panels"]:
            assert panel["datasource"]["uid"] == "${datasource}" and panel["fieldConfig"]["defaults"]["unit"]


def test_the_alerts_use_real_metrics_and_the_target_has_the_default_port():
    assert set(re.findall(r"kvcluster_(\w+)", (FOLDER / "prometheus" / "alerts.yml").read_text())) <= set(METRICS)
    assert f':{Config().metrics_port}"' in (FOLDER / "prometheus" / "prometheus.yml").read_text()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus")
def test_every_alert_passes_promtool():
    rule_tests = Path(__file__).with_name("alerts_test.yml")
    for arguments in (["check", "config", FOLDER / "prometheus" / "prometheus.yml"], ["test", "rules", rule_tests]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    alerts = re.findall(r"alert: (\w+)", (FOLDER / "prometheus" / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", rule_tests.read_text()))


def test_the_command_writes_every_file_and_keeps_changed_ones(tmp_path):
    target = tmp_path / "new [folder]"
    assert write_dashboards(target).returncode == 0
    assert files_in(target) == files_in(FOLDER)

    edited = target / "prometheus" / "prometheus.yml"
    edited.write_text("mine")
    refused = write_dashboards(target)
    assert refused.returncode == 1 and "--force" in refused.stderr and edited.read_text() == "mine"
    assert "Not a directory" in write_dashboards(edited).stderr
    written = json.loads(write_dashboards(target, "--force", "--json").stdout)["files"]
    assert str(edited) in written and len(written) == len(files_in(FOLDER))
    assert files_in(target) == files_in(FOLDER)
