"""Doing just what tfinit prints and writes, with the run's lock still kept."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lab import recovering, servers
from lab.sites import APPLY

POLICY = json.dumps(
    {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]}
)
TRUST = POLICY.replace('"s3:*", "Resource": "*"', '"sts:AssumeRole", "Principal": {"AWS": "*"}')
VPC, SUBNET, TABLE = "${aws_vpc.x.id}", "${aws_subnet.x.id}", "${aws_route_table.x.id}"
API = {"rest_api_id": "${aws_api_gateway_rest_api.x.id}"}
IN_GROUP = {"log_group_name": "${aws_cloudwatch_log_group.x.name}"}
WITH_A_BLOCK = {
    "vpc": {"cidr_block": "10.0.0.0/16"},
    "subnet": {"vpc_id": VPC, "cidr_block": "10.0.1.0/24"},
    **{kind: {"vpc_id": VPC} for kind in ("route_table", "internet_gateway", "network_acl")},
    "security_group": {"vpc_id": VPC},
    "network_interface": {"subnet_id": SUBNET},
    **{kind: {} for kind in ("eip", "kms_key", "s3_bucket", "cloudwatch_log_group", "sns_topic")},
    **{kind: {"name": "NAME"} for kind in ("iam_user", "iam_group", "ecr_repository")},
    "iam_instance_profile": {"name": "NAME"},
    "iam_role": {"assume_role_policy": TRUST},
    "iam_policy": {"policy": POLICY},
    "kms_alias": {"name": "alias/NAME", "target_key_id": "${aws_kms_key.x.id}"},
    "ssm_parameter": {"name": "NAME", "type": "String", "value": "x"},
    "dynamodb_table": {"name": "NAME", "hash_key": "k", "billing_mode": "PAY_PER_REQUEST"}
    | {"attribute": {"name": "k", "type": "S"}},
    "lb_target_group": {"port": 80, "protocol": "HTTP", "vpc_id": VPC},
}
WITH_A_COMMAND = {
    "route_table_association": {"subnet_id": SUBNET, "route_table_id": TABLE},
    "route": {"route_table_id": TABLE, "destination_cidr_block": "0.0.0.0/0"}
    | {"gateway_id": "${aws_internet_gateway.x.id}"},
    "iam_role_policy_attachment": {"role": "${aws_iam_role.x.name}"}
    | {"policy_arn": "${aws_iam_policy.x.arn}"},
    "api_gateway_rest_api": {"name": "NAME"},
    "api_gateway_model": API | {"name": "m", "content_type": "application/json", "schema": "{}"},
    "api_gateway_request_validator": API | {"name": "v"},
    "wafv2_ip_set": {"name": "NAME", "scope": "REGIONAL", "ip_address_version": "IPV4"},
    "cloudwatch_log_stream": IN_GROUP | {"name": "s"},
    "cloudwatch_log_metric_filter": IN_GROUP
    | {"name": "f", "pattern": "x"}
    | {"metric_transformation": {"name": "m", "namespace": "n", "value": "1"}},
    "ecs_cluster": {"name": "NAME"},
}
SERVICES = "ec2 sts iam kms s3 logs sns ecr ssm dynamodb elbv2 apigateway wafv2 ecs"


def add(site, provider, resources, moto=None):
    """They are made before the slow one."""
    wanted = site.terraform.setdefault("required_providers", {})
    for name in ("time", provider):
        wanted[name] = {"source": f"registry.terraform.io/hashicorp/{name}"}
    site.mirror("providers", *(f"{name}-provider" for name in wanted if name != "time"))
    if moto:
        skips = ("credentials_validation", "metadata_api_check")
        settings = {"region": "us-east-1", "endpoints": dict.fromkeys(SERVICES.split(), moto.url)}
        settings |= {f"skip_{name}": True for name in skips} | {"s3_use_path_style": True}
        site.blocks["provider"] = {"aws": settings}
    for kind, body in json.loads(json.dumps(resources).replace("NAME", site.backend.name)).items():
        site.resources[f"{provider}_{kind}"] = {"x": body}
        site.resources["time_sleep"]["slow"]["depends_on"] += [f"{provider}_{kind}.x"]


def crash(site, *arguments):
    site.with_defaults().env["TF_STATE_PERSIST_INTERVAL"] = "3600"
    running = site.supervise(site.name, *APPLY, *arguments, options=["--state-dir", site.state_dir])
    running.wait_for("time_sleep.slow: Creating...", timeout=300).identified().engine.kill()
    assert (running.wait(), site.verdict()["lock"]) == (137, "kept")
    return running.output()


def shell(site, command):
    return subprocess.run(command, shell=True, cwd=site.folder, env=site.env, capture_output=True)


def plan_with_blocks(site):
    """As the file's first lines say. Returns the action for each type."""
    path = Path(shutil.copy(site.verdict()["untracked"]["imports"], site.folder))
    done = shell(site, re.search(r"`([^`]* plan[^`]*)`", path.read_text())[1] + " -json")
    assert done.returncode == 0, done.stdout
    changes = [
        one["change"] for one in map(json.loads, done.stdout.splitlines()) if "change" in one
    ]
    return {change["resource"]["resource_type"]: change for change in changes}


@pytest.mark.promise(4)
@pytest.mark.parametrize("backend", ["s3", "kubernetes"])
def test_the_printed_commands_work_under_the_kept_lock(make_site, engine, backend):
    site = make_site(engine, backend)
    add(site, "random", {"id": {"byte_length": "${var.size}"}})
    site.blocks["variable"], given = {"size": {}}, "-var-file=prod.tfvars"
    (site.folder / "prod.tfvars").write_text("size = 8")
    site.resources["terraform_data"] = {"old": {}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["terraform_data.old"]
    site.init().run(*APPLY, given, "-target=terraform_data.old")
    output, lock = crash(site, given, "-replace=terraform_data.old"), site.backend.lock()
    assert f"run those commands in {site.folder}," in output
    value = re.search(r"random_id.x: Creation complete.*\[id=(.*)\]", output)[1]
    commands = re.findall(r"`(TF_WORKSPACE[^`]*)`", output)
    assert ["random_id.x" in commands[0], " state rm " in commands[1]] == [True, True]
    for command in commands:
        done = shell(site, command.replace(" ID", f" {value}"))
        assert done.returncode == 0, done.stderr
    assert site.backend.lock() == lock
    assert "random_id.x will be" not in site.run("plan", given, "-lock=false", "-no-color")
    assert "terraform_data" not in site.run("state", "list")


@pytest.mark.only_from("all")
def test_no_block_fails_the_plan_and_none_replaces_its_object(make_site, server, engine):
    site = make_site(engine)
    add(site, "aws", WITH_A_BLOCK | WITH_A_COMMAND, server(servers.Moto))
    crash(site.init())
    listed = Path(site.verdict()["untracked"]["imports"]).read_text()
    assert set(re.findall(r"import -lock=false aws_(\w+)\.x", listed)) == set(WITH_A_COMMAND)
    changes = plan_with_blocks(site)
    assert {changes[f"aws_{kind}"]["action"] for kind in WITH_A_BLOCK} <= {"import", "update"}


@pytest.mark.only_from("all")
def test_an_object_that_is_named_from_a_lost_value_is_not_replaced(make_site, server):
    site = make_site()
    add(site, "random", {"id": {"byte_length": 8}})
    add(site, "aws", {"s3_bucket": {"bucket": "b-${random_id.x.hex}"}}, server(servers.Moto))
    output = crash(site.init())
    assert "import blocks" not in output
    value = re.search(r"random_id.x: Creation complete.*\[id=(.*)\]", output)[1]
    first = re.search(r"`(TF_WORKSPACE[^`]*)`", output)[1]
    assert shell(site, first.replace(" ID", f" {value}")).returncode == 0
    assert recovering.recover(site)[0] == 1
    changes = plan_with_blocks(site)
    assert ("random_id" in changes, changes["aws_s3_bucket"]["action"]) == (False, "import")
