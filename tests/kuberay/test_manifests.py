"""The manifests in deploy/kuberay: against the published schemas, against each other, and against kvcluster."""

import re
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from kvcluster._cli import app
from kvcluster._core.settings.config import load_config
from kvcluster._core.settings.sizes import parse_size
from kvcluster._ray.actors.placement import NODE_GROUP_LABEL

_FOLDER = Path(__file__).parents[2] / "deploy" / "kuberay"
RESOURCES = [each for path in sorted(_FOLDER.glob("*.yaml")) for each in yaml.safe_load_all(path.read_text())]
KUBERNETES_VERSION = "1.33"


def of_kind(kind):
    return [each for each in RESOURCES if each["kind"] == kind]


(RAY,), (SETTINGS,), (MONITOR,) = of_kind("RayCluster"), of_kind("ConfigMap"), of_kind("PodMonitor")
GROUPS = {"headgroup": RAY["spec"]["headGroupSpec"]} | {g["groupName"]: g for g in RAY["spec"]["workerGroupSpecs"]}


def pod_of(group):
    return GROUPS[group]["template"]["spec"]


def container_of(group):
    return pod_of(group)["containers"][0]


def ports_selected_by(selector):
    """By the labels that KubeRay gives its pods."""
    ports = {}
    for group in GROUPS:
        node_type = "head" if group == "headgroup" else "worker"
        labels = {"ray.io/cluster": RAY["metadata"]["name"], "ray.io/group": group, "ray.io/node-type": node_type}
        if selector.items() <= labels.items():
            ports |= {port["name"]: port["containerPort"] for port in container_of(group).get("ports", [])}
    return ports


def mounted_files(group):
    sources = {"configMap": SETTINGS["data"], "secret": of_kind("Secret")[0]["stringData"]}
    volumes = {volume["name"]: volume for volume in pod_of(group)["volumes"]}
    return {
        f"{mount['mountPath']}/{name}"
        for mount in container_of(group)["volumeMounts"]
        for kind in sources.keys() & volumes[mount["name"]].keys()
        for name in sources[kind]
    }


@pytest.fixture
def config(tmp_path):
    (tmp_path / "kvcluster.toml").write_text(SETTINGS["data"]["kvcluster.toml"])
    return load_config(tmp_path / "kvcluster.toml")


def test_built_in_resources_and_pod_templates_fit_the_schemas_of_kubernetes():
    schemas = pytest.importorskip("kubernetes_validate", reason="it holds the schemas")
    wrapper = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "group"}}
    templates = [wrapper | {"template": group["template"]} for group in GROUPS.values()]
    for resource in [each for each in RESOURCES if each["apiVersion"] == "v1"] + templates:
        schemas.validate(resource, KUBERNETES_VERSION, strict=True)
    with pytest.raises(schemas.ValidationError):
        schemas.validate(wrapper | {"template": {"spec": pod_of("cache") | {"volume": []}}}, KUBERNETES_VERSION, True)


@pytest.mark.parametrize("has_token", [False, True])
def test_the_pod_monitor_fits_the_operators_schema(has_token):
    text = (_FOLDER / "podmonitor.yaml").read_text()
    monitor = yaml.safe_load(text.replace("# authorization:", "authorization:") if has_token else text)
    assert ("authorization" in monitor["spec"]["podMetricsEndpoints"][0]) == has_token
    models = pytest.importorskip("cloudcoil.models.prometheus_operator.v1", reason="it is generated from the CRD")
    # The models skip a field that they do not know, and then it is missing here.
    assert models.PodMonitor.model_validate(monitor).model_dump(by_alias=True, exclude_unset=True) == monitor


def test_ray_gets_a_token_and_is_a_release_that_kvcluster_supports():
    dependencies = tomllib.loads((_FOLDER.parents[1] / "pyproject.toml").read_text())["project"]["dependencies"]
    assert RAY["spec"]["authOptions"] == {"mode": "token"}
    assert f"ray[default]>={RAY['spec']['rayVersion'].removesuffix('.0')}" in dependencies


def test_the_record_of_ended_secrets_outlives_the_head(config):
    (mount,) = (each for each in container_of("headgroup")["volumeMounts"] if each["mountPath"] == config.state_path)
    (volume,) = (each for each in pod_of("headgroup")["volumes"] if each["name"] == mount["name"])
    (claim,) = of_kind("PersistentVolumeClaim")
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"] and not mount.get("readOnly")


def test_services_and_scraping_reach_the_ports_of_the_settings(config):
    reached = {}
    for service in of_kind("Service"):
        (port,) = service["spec"]["ports"]
        assert ports_selected_by(service["spec"]["selector"])[port["targetPort"]] == port["port"]
        reached[service["metadata"]["name"]] = port["port"]
    assert reached == {"kvcluster": config.publisher_port, "kvcluster-pools": config.pool_port}
    (endpoint,) = MONITOR["spec"]["podMetricsEndpoints"]
    assert ports_selected_by(MONITOR["spec"]["selector"]["matchLabels"])[endpoint["port"]] == config.metrics_port
    hook = container_of("cache")["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert f"KVCLUSTER_ADDRESS={','.join(f'{name}:{port}' for name, port in reached.items())} " in hook


def test_the_hooks_use_files_and_options_that_exist(config):
    start = container_of("headgroup")["lifecycle"]["postStart"]["exec"]["command"][-1]
    stop = container_of("cache")["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert {config.secret_file, re.search(r"/etc/\S+", start)[0]} <= mounted_files("headgroup")
    assert container_of("cache")["env"][0]["value"] in mounted_files("cache")
    for script in (SETTINGS["data"]["start.sh"], stop):
        name, arguments = re.search(r"kvcluster (\w+) (.*)", script).groups()
        options = {flag for each in typer.main.get_command(app).commands[name].params for flag in each.opts}
        assert set(re.findall(r"--\w+", arguments)) <= options
    assert int(re.search(r"--timeout (\d+)s", stop)[1]) + 20 <= pod_of("cache")["terminationGracePeriodSeconds"]


def test_the_pools_group_is_fixed_and_has_memory_for_all_that_it_holds(config):
    name = config.node_selector[NODE_GROUP_LABEL]
    group, parameters = GROUPS[name], GROUPS[name]["rayStartParams"]
    assert group["minReplicas"] == group["maxReplicas"]
    (shm,) = (volume["emptyDir"] for volume in pod_of(name)["volumes"] if volume["name"] == "shm")
    shm_bytes, resources = parse_size(shm["sizeLimit"] + "B"), container_of(name)["resources"]
    assert shm_bytes >= 1.03 * config.memory_bytes + int(parameters["object-store-memory"])
    # Ray kills workers beyond 95% of the limit.
    assert 0.95 * parse_size(resources["limits"]["memory"] + "B") >= shm_bytes + int(parameters["memory"]) + (3 << 30)
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
