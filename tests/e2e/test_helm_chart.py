"""The Helm chart: rendered by helm, checked against Kubernetes' schemas, and its command tried here."""

import base64
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from hosts import Hosts
from serving import ROOT, Command, Server

CHART = ROOT / "packaging/helm/trireme"
HELM = shutil.which("helm") or shutil.which("helm", path=Path(sys.prefix) / "helm/bin")
OLDEST, NEWEST = "1.27", "1.37"
MONITORED = {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "resources": {"limits": {"memory": "1Ti", "rdma/ib": 1}},
    "secrets": {"hfToken": "hub-token"},
    "cache": {"storageClass": "shared"},
    "service": {"annotations": {"a": "b"}},
    "metrics": MONITORED,
    "podAnnotations": {"a": "b"},
    "runtimeClassName": "nvidia",
    "nodeSelector": {"gpu": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "volumes": [{"name": "models", "hostPath": {"path": "/models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
}


def helm(*arguments, **values):
    if not HELM:
        warnings.warn("the Helm chart is NOT TESTED: there is no helm", stacklevel=1)
        pytest.skip("there is no helm")
    given = yaml.safe_dump({"image": "trireme:1", "model": "owner/model"} | values)
    command = [HELM, *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=60)


def render(release="llm", **values):
    """The chart's objects, by kind."""
    run = helm("template", release, **values)
    assert run.returncode == 0, run.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(run.stdout) if each}


def pods_of(objects):
    """The templates of the pod that serves, and of any worker."""
    if "Deployment" in objects:
        return [objects["Deployment"]["spec"]["template"]]
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def container_of(pod):
    return pod["spec"]["containers"][0]


def selects(labels, target):
    return labels.items() <= target["metadata"]["labels"].items()


def read_secret(objects, reference):
    assert reference["name"] == objects["Secret"]["metadata"]["name"]
    value = objects["Secret"]["data"].get(reference["key"])
    assert value or reference["optional"]
    return value and base64.b64decode(value).decode()


def variables_of(objects, pod):
    return {
        each["name"]: each.get("value") or read_secret(objects, each["valueFrom"]["secretKeyRef"])
        for each in container_of(pod)["env"]
    }


@pytest.mark.parametrize(
    ("values", "version"),
    [({}, OLDEST), (EVERYTHING, NEWEST), ({"nodes": 2}, NEWEST), (EVERYTHING | {"nodes": 2}, OLDEST)],
    ids=["plain", "everything", "nodes", "nodes with everything"],
)
def test_the_objects_fit_the_schemas(values, version):
    lint = helm("lint", "--strict", **values)
    assert lint.returncode == 0, lint.stdout
    objects = render(**values)
    # The schemas of the two custom kinds are not at hand, but those of the pods in them are.
    built_in = [each for kind, each in objects.items() if kind not in ("LeaderWorkerSet", "ServiceMonitor")]
    pods = [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in pods_of(objects)]
    for each in built_in + pods:
        kubernetes_validate.validate(each, version, strict=True)


def test_a_group_keeps_its_leader_when_a_worker_restarts():
    objects = render("a-release-name-that-is-as-long-as-helm-allows-it-to-b", nodes=3, gpus=8, **EVERYTHING)
    group = objects["LeaderWorkerSet"]
    assert group["spec"]["startupPolicy"] == "LeaderCreated"
    assert [group["spec"]["leaderWorkerTemplate"][key] for key in ("size", "restartPolicy")] == [3, "None"]
    assert group["metadata"]["name"] != objects["Service"]["metadata"]["name"]
    assert len(f"{group['metadata']['name']}-999-0123456789") <= 63  # a label of its StatefulSets

    leader, worker = pods = pods_of(objects)
    assert container_of(leader)["args"] == container_of(worker)["args"]
    assert not [key for key in container_of(worker) if key.endswith("Probe")]
    assert [selects(objects["Service"]["spec"]["selector"], pod) for pod in pods] == [True, False]
    assert all(selects(objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"], pod) for pod in pods)
    first, second = (variables_of(objects, pod) for pod in pods)
    assert len(first["TRIREME_API_KEY"]) >= 32 and len(first["TRIREME_LINK_TOKEN"]) >= 32
    assert first == second and first["HF_TOKEN"] == "hub-token"
    assert container_of(worker)["resources"]["limits"] == {"memory": "1Ti", "rdma/ib": 1, "nvidia.com/gpu": 8}
    assert objects["PersistentVolumeClaim"]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_what_exists_is_used_and_arguments_stay_as_they_are():
    text = '{"a": "b\\n"}\n- c: {{ d }} # e'
    arguments = ["--max-model-len", 1010000, 0.9, text, {"factor": 4}]
    objects = render(secrets={"existing": "mine"}, cache={"existingClaim": "models"}, args=arguments)
    assert set(objects) == {"Deployment", "Service"}
    (pod,) = pods_of(objects)
    assert container_of(pod)["args"][-5:] == ["--max-model-len", "1010000", "0.9", text, '{"factor":4}']
    assert {each["valueFrom"]["secretKeyRef"]["name"] for each in container_of(pod)["env"][1:]} == {"mine"}
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "models"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": ""}, "model"),
        ({"nodes": 0}, "nodes"),
        ({"secrets": {"apikey": "typo"}}, "apikey"),
        ({"secrets": {"existing": "mine", "apiKey": "lost"}}, "would be ignored"),
    ],
)
def test_bad_values_are_refused(values, named):
    run = helm("template", "llm", **values)
    assert run.returncode != 0 and named in run.stderr


@pytest.mark.parametrize("public", [False, True])
def test_the_command_answers_the_probes_and_the_monitor(tiny_model, tmp_path, public):
    objects = render(model=str(tiny_model()), gpus=0, metrics=MONITORED | {"public": public})
    (pod,) = pods_of(objects)
    container = container_of(pod)
    assert container["livenessProbe"]["httpGet"]["path"] == "/v2/health/live"
    env = variables_of(objects, pod) | {"HF_HOME": tmp_path}
    with Server(*container["args"], "--host", "127.0.0.1", "--port", 0, env=env) as server:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.request("GET", container[probe]["httpGet"]["path"])[0] == 200
        assert server.request("GET", "/v1/models")[0] == 401
        assert server.request("GET", "/metrics")[0] == (200 if public else 401)

        monitor = objects["ServiceMonitor"]["spec"]
        assert selects(monitor["selector"]["matchLabels"], objects["Service"])
        (endpoint,) = monitor["endpoints"]
        assert ("authorization" in endpoint) != public
        server.key = None if public else read_secret(objects, endpoint["authorization"]["credentials"])
        assert server.request("GET", endpoint["path"])[0] == 200


def test_the_pods_of_a_group_find_each_other(tiny_model, tmp_path):
    objects = render(model=str(tiny_model()), nodes=2, gpus=0, args=["--threads", 1])
    with Hosts(tmp_path, 2).made() as hosts:
        group = {"LWS_GROUP_SIZE": 2, "LWS_LEADER_ADDRESS": hosts.addresses[0], "HF_HOME": tmp_path}
        leader, worker = (
            {
                "env": variables_of(objects, pod) | group | {"LWS_WORKER_INDEX": rank},
                "launcher": ["ip", "netns", "exec", hosts.names[rank]],
            }
            for rank, pod in enumerate(pods_of(objects))
        )
        arguments, host = container_of(pods_of(objects)[0])["args"], hosts.addresses[0]
        key = leader["env"]["TRIREME_API_KEY"]
        with (
            Command("serve", *arguments, **worker) as second,
            Server(*arguments, "--host", host, host=host, key=key, **leader) as server,
        ):
            assert server.port == 8000 and len(server.shards()) == 2
            assert server.complete([1, 2], max_tokens=2)
            server.stop()
            assert second.wait() == 0
