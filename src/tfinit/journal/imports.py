"""What is known of resource types and engines: how a lost object gets back into a state.

Nothing that tfinit can see says whether an object can be imported by the ID that its engine
printed, and one refused import block fails the whole plan. So a block is written only where a
provider's convention vouches for the ID. Any other object gets a command, whose refusal harms
nothing else.
"""

import re
import zlib
from collections.abc import Mapping

from tfinit.core import address
from tfinit.core.run import Run

# An import of these would put wrong values into the state, or there is no object to import.
_NO_OBJECT = r"(random|time|local|null|tls|archive)_.*|terraform_data"
# Names are built from these, and an object whose name changes is replaced.
_NAMES_OTHERS = r"random_(?!password$|bytes$).*"
_TAKES_ITS_VALUE_BACK = r"random_(id|uuid|string|integer)"
# The ID of these is, or can contain, the secret that they make. Not even a journal has it.
SECRET_ID = r"^random_bytes$|_(token|password|api_key|secret_id)$"
# Their provider tells a secret only once, when it makes them.
_LOSES_ITS_SECRET = r"aws_iam_(access_key|user_login_profile|service_specific_credential)"
# These are imported by their arguments, which a plan shows. The first whole form counts.
_IMPORTED_BY = {
    "random_id": "{prefix},{id} {id}",
    "random_integer": "{id},{min},{max},{seed} {id},{min},{max}",
    "aws_route": "{route_table_id}_{destination_cidr_block} "
    "{route_table_id}_{destination_ipv6_cidr_block} {route_table_id}_{destination_prefix_list_id}",
    "aws_route_table_association": "{subnet_id}/{route_table_id} {gateway_id}/{route_table_id}",
    "aws_iam_role_policy_attachment": "{role}/{policy_arn}",
    "aws_iam_user_policy_attachment": "{user}/{policy_arn}",
    "aws_iam_group_policy_attachment": "{group}/{policy_arn}",
    "aws_cloudwatch_log_stream": "{log_group_name}:{name}",
    "aws_cloudwatch_log_metric_filter": "{log_group_name}:{name}",
    "aws_api_gateway_model": "{rest_api_id}/{name}",
    "aws_api_gateway_request_validator": "{rest_api_id}/{id}",
    "aws_wafv2_ip_set": "{id}/{name}/{scope}",
    "aws_ecs_cluster": "{name}",
}
# The first versions that have `destroy = false` in a resource's lifecycle.
_MAY_RETAIN = {"terraform": (1, 16), "tofu": (1, 12)}

# A type that joins objects, or is a part of one, is mostly imported by the names of its parents.
_PART = r".*_(association|attachment|accepter|member|membership|binding|rule|route|permission|tag)"
_PART += r"|google_.*_iam_(policy|audit_config)|.*_(state|signed_url_key)"
# A type that makes its object out of another cannot be imported at all.
_DERIVED = r".*_(copy|import|from_\w+)"
# The families of types with IDs such as vpc-0a1b2c3d. Elsewhere that may be a name that was chosen.
_EC2 = r"""(?x)aws_(
    (vpc|vpn|ec2|efs|ebs)(_.*)?|subnet|instance|eip|ami|security_group|route_table|launch_template
    |flow_log|network_(acl|interface)|(nat|customer|(egress_only_)?internet)_gateway)"""
# For each family of types, the IDs that name an object in full.
_WHOLE_ID = {
    _EC2: r"[a-z]+(-[a-z]+)?-([0-9a-f]{8}|[0-9a-f]{17})",
    r"aws_(iam|lb|alb|sns|sfn|acm|secretsmanager)_.*|aws_a?lb": r"arn:[^|,\s]+",
    r"azurerm_.*": r"/subscriptions/[^|;]+",
    r"google_(compute|container|pubsub|secret_manager|cloud_run_v2)_.*": r"projects/[^:]+",
}
# These common types are imported by their ID too, though its form does not show that.
_BY_NAME = r"""(?x)aws_(
    s3_bucket|iam_(role|user|group|instance_profile)|sqs_queue|dynamodb_table|kms_(key|alias)
    |cloudwatch_log_group|ecr_repository|route53_zone|ssm_parameter)"""


def has_object(kind: str) -> bool:
    return not re.fullmatch(_NO_OBJECT, kind)


def names_others(kind: str) -> bool:
    return bool(re.fullmatch(_NAMES_OTHERS, kind))


def takes_its_value_back(kind: str) -> bool:
    return bool(re.fullmatch(_TAKES_ITS_VALUE_BACK, kind))


def is_import_id(kind: str, printed: str) -> bool:
    if re.fullmatch(_BY_NAME, kind):
        return True
    if re.fullmatch(f"{_PART}|{_DERIVED}", kind):
        return False
    rules = _WHOLE_ID.items()
    return any(re.fullmatch(types, kind) and re.fullmatch(ids, printed) for types, ids in rules)


def id_may_be_secret(kind: str) -> bool:
    return bool(re.search(SECRET_ID, kind)) or names_others(kind)


def loses_secret(kind: str) -> bool:
    return bool(re.fullmatch(_LOSES_ITS_SECRET, kind))


def needs_arguments(kind: str) -> bool:
    return kind in _IMPORTED_BY


def import_id(kind: str, printed: str | None, arguments: Mapping[str, object]) -> str | None:
    """None if a part is not known. A plan leaves out such an argument, and has an unset as None."""
    parts = {**arguments, "id": printed}
    for form in _IMPORTED_BY.get(kind, "{id}").split():
        names = re.findall(r"\{(\w+)\}", form)
        if any(name not in parts for name in names):
            return None
        if all(parts[name] not in (None, "") for name in names):
            return form.format_map(parts)
    return None


def aside_of(at: str, run: Run) -> str:
    """An address that no block describes, so that the next apply destroys what is moved there."""
    _, kind, name, _ = address.split(at)
    return f"{kind}.{name}_old_{zlib.crc32(ascii([run.id, at]).encode()):08x}"


def version_of(run: Run) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,9})\.(\d{1,9})", run.version)
    return (int(found[1]), int(found[2])) if found else None


def may_retain(run: Run) -> bool:
    """Whether its engine can replace an object and yet keep the old one."""
    return (version_of(run) or _MAY_RETAIN[run.program]) >= _MAY_RETAIN[run.program]
