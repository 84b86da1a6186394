"""Whether an object can be imported by the ID that its engine printed.

Nothing that tfinit can see says so, and one refused import block fails the whole plan. So a block
is written only where a provider's convention vouches for the ID. Any other object gets a command,
whose refusal harms nothing else.
"""

import re

# An import of these would put wrong values into the state, or there is no object to import.
_NO_OBJECT = r"(random|time|local|null|tls|archive)_.*|terraform_data"
# Names are built from these, and an object whose name changes is replaced.
_NAMES_OTHERS = r"random_(?!password$|bytes$).*"
_TAKES_ITS_VALUE_BACK = r"random_(id|uuid|string)"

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
