"""Validates the files in configs/cluster against Ray's schemas and Captionry's command line."""

import shlex
from pathlib import Path

import ray
import yaml
from ray._common.utils import import_attr
from ray.autoscaler._private.util import validate_config
from ray.serve.schema import ServeDeploySchema

from captionry_jobs.cli.parser import build_parser
from captionry_serve.limits import MAX_REQUEST_BYTES
from captionry_serve.ray_internals import PROXY_ENVIRONMENT

CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs" / "cluster"


def load_first_document(name):
    return next(yaml.safe_load_all((CONFIG_DIRECTORY / name).read_text()))


def test_cluster_launcher_config_is_valid():
    validate_config(load_first_document("aws.yaml"))


def test_rayjob_has_valid_entrypoint_and_matching_ray_version():
    spec = load_first_document("rayjob.yaml")["spec"]
    assert build_parser().parse_args(shlex.split(spec["entrypoint"])[1:]).out.startswith("s3://")
    assert spec["rayClusterSpec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_rayservice_config_builds_application(toy_models):
    config = ServeDeploySchema(**yaml.safe_load(load_first_document("rayservice.yaml")["spec"]["serveConfigV2"]))
    (application,) = config.applications
    arguments = application.args | {"models": dict.fromkeys(application.args["models"], str(toy_models.first))}
    assert isinstance(import_attr(application.import_path)(arguments), ray.serve.Application)


def test_ingress_body_limit_matches_server():
    service, ingress = yaml.safe_load_all((CONFIG_DIRECTORY / "rayservice.yaml").read_text())
    assert (
        ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-body-size"]
        == f"{MAX_REQUEST_BYTES >> 20}m"
    )
    cluster = service["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert PROXY_ENVIRONMENT.items() <= {(variable["name"], variable.get("value")) for variable in container["env"]}
