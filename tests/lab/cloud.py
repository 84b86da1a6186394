"""A mixed apply of the real AWS provider on moto, and the truth about what it has made there."""

import functools
import json
import random
import re
import time
import uuid
from typing import NamedTuple
from urllib.parse import parse_qs

from lab.servers import aws
from lab.standins import Proxy
from lab.tools import tool
from lab.waiting import until

PROVIDER = {"aws": {"source": "registry.terraform.io/hashicorp/aws"}}
RANDOM = {"random": {"source": "registry.terraform.io/hashicorp/random"}}

# A key that is hard to parse and to quote, and below it how an engine prints that.
KEY = 'é "hi" ${x} \\: Creating... [id=x]'
GATEWAY = r'module.net["é \"hi\" $${x} \\: Creating... [id=x]"].aws_internet_gateway.provisioned'
VPC, ROUTES = "aws_vpc.main", "aws_route_table.main"
RENEWED, SWAPPED = "aws_subnet.destroyed_first", "aws_subnet.created_first"
GROUP, PARAMETER = "aws_cloudwatch_log_group.named", "aws_ssm_parameter.password"
NAME, PASSWORD = "random_id.name", "random_password.secret"
# These refuse their printed IDs. The first is imported by two others, and the second not at all.
LINK, ITEM = "aws_route_table_association.main", "aws_dynamodb_table_item.main"

ADDRESSES = VPC, ROUTES, RENEWED, SWAPPED, GATEWAY, GROUP, PARAMETER, LINK, ITEM
OPERATIONS = 11  # nine creates, and the deletes of the two old subnets
# An object that is deleted and made again under its name shows only in the calls.
DELETES = {"DeleteLogGroup": GROUP, "DeleteParameter": PARAMETER, "DeleteItem": ITEM}
SAVE_INTERVAL = (
    20  # seconds; an engine saves when a resource finishes this long after its last save
)
THRIFT = {"TF_DISABLE_PLUGIN_TLS": "1", "GOGC": "400"}  # these spare the engine's CPU
# A provider that no engine has started logs everything, unless it is told not to.
LOGS = "SDK SDK_PROTO SDK_MUX SDK_HELPER_SCHEMA SDK_FRAMEWORK PROVIDER PROVIDER_AWS"

_client = functools.cache(aws)


class Object(NamedTuple):
    address: str
    id: str  # as the engine prints and saves it
    import_id: str | None


def provider_block(url, *services):
    skips = ("credentials_validation", "requesting_account_id", "metadata_api_check")
    settings = {"region": "us-east-1", "endpoints": [dict.fromkeys(("sts", *services), url)]}
    return {"aws": settings | {f"skip_{name}": True for name in skips}}


def tracked(site):
    """The type and the ID of each object in the state."""
    resources = json.loads(site.backend.state() or "{}").get("resources", [])
    return {
        (kind["type"], one["attributes"]["id"]) for kind in resources for one in kind["instances"]
    }


def type_of(address):
    return address.split(".")[-2]


def call_of(request):
    target = request.headers.get("X-Amz-Target")
    return target.rpartition(".")[2] if target else parse_qs(request.body.decode())["Action"][0]


def is_write(request):
    return not call_of(request).startswith(("Describe", "Get", "List"))


class Cloud(Proxy):
    """Stands before moto. The site starts with a VPC, a route table and two subnets to replace."""

    def __init__(self, site, moto):
        super().__init__(moto.url)
        self.site, self.name = site, site.backend.name
        self._ec2, self._logs, self._ssm, self._dynamodb = (
            _client(service, moto.url) for service in ("ec2", "logs", "ssm", "dynamodb")
        )
        self._dice, self._open = None, []
        self._writes_to_stall, self._stalled_until = 0, 0

    def __enter__(self):
        super().__enter__()
        self._configure()
        self._seed()
        self.site.init()
        return self

    def _configure(self):
        site, in_vpc = self.site, {"vpc_id": f"${{{VPC}.id}}"}
        name = f"${{{NAME}.hex}}"
        resources = {
            NAME: {"byte_length": 8, "prefix": f"{self.name}-"},
            PASSWORD: {"length": 24, "special": False},
            VPC: {"cidr_block": "10.0.0.0/16"},
            ROUTES: in_vpc,
            RENEWED: in_vpc | {"cidr_block": "10.0.11.0/24"},
            SWAPPED: in_vpc
            | {"cidr_block": "10.0.12.0/24", "lifecycle": {"create_before_destroy": True}},
            LINK: {"subnet_id": f"${{{RENEWED}.id}}", "route_table_id": f"${{{ROUTES}.id}}"},
            GROUP: {"name": name},
            PARAMETER: {"name": name, "type": "SecureString", "value": f"${{{PASSWORD}.result}}"},
            ITEM: {"table_name": self.name, "hash_key": "key", "depends_on": [PARAMETER]}
            | {"item": json.dumps({"key": {"S": "main"}})},
        }
        site.resources = {}
        for address, body in resources.items():
            kind, label = address.split(".")
            site.resources.setdefault(kind, {})[label] = body
        provisioner = {"local-exec": {"command": "sleep 0.5; touch ../provisioned-${self.id}"}}
        gateway = {"tags": {"site": self.name}, "provisioner": provisioner}
        module = {"terraform": {"required_providers": PROVIDER}}
        module["resource"] = {"aws_internet_gateway": {"provisioned": gateway}}
        (site.folder / "net").mkdir()
        (site.folder / "net/main.tf.json").write_text(json.dumps(module))
        (site.folder / "keys.json").write_text(json.dumps({KEY: 1}))
        each = '${jsondecode(file("keys.json"))}'
        site.blocks["module"] = {"net": {"source": "./net", "for_each": each}}
        site.blocks["provider"] = provider_block(self.url, "ec2", "logs", "ssm", "dynamodb")
        site.terraform["required_providers"] = PROVIDER | RANDOM
        site.mirror("aws-provider", "random-provider")

    def _seed(self):
        """An apply would cost seconds of CPU. The next refresh fills in what this state omits."""
        self._dynamodb.create_table(
            TableName=self.name,
            KeySchema=[{"AttributeName": "key", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "key", "AttributeType": "S"}],
            BillingMode="PAY_PER_REQUEST",
        )
        self._vpc = vpc = self._ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        routes = self._ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        saved = {VPC: {"id": vpc, "cidr_block": "10.0.0.0/16"}}
        saved[ROUTES] = {"id": routes, "vpc_id": vpc}
        for address, block in (RENEWED, "10.0.1.0/24"), (SWAPPED, "10.0.2.0/24"):
            subnet = self._ec2.create_subnet(VpcId=vpc, CidrBlock=block)["Subnet"]["SubnetId"]
            saved[address] = {"id": subnet, "vpc_id": vpc, "cidr_block": block}
        self.outdated = {one for one in self.objects() if one.address in (RENEWED, SWAPPED)}
        provider = f'provider["{PROVIDER["aws"]["source"]}"]'
        resources = [
            dict(zip(("type", "name"), address.split("."), strict=True))
            | {"mode": "managed", "provider": provider, "instances": [{"attributes": attributes}]}
            for address, attributes in saved.items()
        ]
        state = {"version": 4, "serial": 1, "lineage": str(uuid.uuid4()), "resources": resources}
        backend = self.site.backend
        backend.server.s3.put_object(Bucket="state", Key=backend.key, Body=json.dumps(state))

    def share_provider(self):
        """Later commands use one running provider, since each start costs seconds."""
        (program,) = tool("aws-provider").rglob("terraform-provider-aws_*")
        env = {f"TF_LOG_{name}": "off" for name in LOGS.split()}
        env |= {"GOGC": "off", "GOMEMLIMIT": "1200MiB", "TMPDIR": str(self.site.root)}
        # An engine watches the provider's pid, and only pid 1 exists in each of our namespaces.
        provider = self.site.start(program, "-debug", env=env, namespace=True)
        offer = until(lambda: re.search(r"(TF_REATTACH_PROVIDERS)='(.*)'", provider.output()))
        self.site.env[offer[1]] = offer[2]

    def be_slow(self, seed, stalls=0):
        """Calls take time on their way there and back, and all stall at write number ``stalls``."""
        self._dice, self._writes_to_stall = random.Random(seed), stalls

    def settle(self):
        """Waits for the calls that were on their way, and is quick from then on."""
        self._dice = None
        until(lambda: not self._open, "the last calls")

    def _pass_on(self, request):
        self._open.append(request)
        try:
            with self.mutex:
                self._writes_to_stall -= is_write(request)
                if is_write(request) and self._writes_to_stall == 0:
                    self._stalled_until = time.monotonic() + SAVE_INTERVAL
            self._travel(request)
            reply = super()._pass_on(request)
            self._travel(request)
            return reply
        finally:
            self._open.remove(request)

    def _travel(self, request):
        if dice := self._dice:
            time.sleep(dice.uniform(0, 0.4 if is_write(request) else 0.05))
            until(lambda: not self._dice or time.monotonic() > self._stalled_until)

    def is_writing(self):
        return any(map(is_write, list(self._open)))

    def writes(self, since):
        return [call_of(request) for request in self.requests[since:] if is_write(request)]

    def objects(self):
        return {*self._network(), *self._named()}

    def _network(self):
        ec2, in_vpc = self._ec2, [{"Name": "vpc-id", "Values": [self._vpc]}]
        found = [(VPC, one["VpcId"]) for one in ec2.describe_vpcs(Filters=in_vpc)["Vpcs"]]
        for one in ec2.describe_subnets(Filters=in_vpc)["Subnets"]:
            found += [
                (RENEWED if one["CidrBlock"].endswith("1.0/24") else SWAPPED, one["SubnetId"])
            ]
        tagged = [{"Name": "tag:site", "Values": [self.name]}]
        for one in ec2.describe_internet_gateways(Filters=tagged)["InternetGateways"]:
            found += [(GATEWAY, one["InternetGatewayId"])]
        for table in ec2.describe_route_tables(Filters=in_vpc)["RouteTables"]:
            if not any(link["Main"] for link in table["Associations"]):  # that is the VPC's own
                found += [(ROUTES, table["RouteTableId"])]
                for link in table["Associations"]:
                    import_id = f"{link['SubnetId']}/{table['RouteTableId']}"
                    yield Object(LINK, link["RouteTableAssociationId"], import_id)
        yield from (Object(address, key, key) for address, key in found)

    def _named(self):
        for group in self._logs.describe_log_groups(logGroupNamePrefix=self.name)["logGroups"]:
            yield Object(GROUP, group["logGroupName"], group["logGroupName"])
        yield from (Object(PARAMETER, name, name) for name in self._parameters())
        for item in self._dynamodb.scan(TableName=self.name)["Items"]:
            yield Object(ITEM, f"{self.name}|key||{item['key']['S']}|", None)

    def _parameters(self):
        ours = [{"Key": "Name", "Option": "BeginsWith", "Values": [self.name]}]
        pages = self._ssm.get_paginator("describe_parameters").paginate(ParameterFilters=ours)
        return [one["Name"] for page in pages for one in page["Parameters"]]

    def passwords(self):
        read = functools.partial(self._ssm.get_parameter, WithDecryption=True)
        return {read(Name=name)["Parameter"]["Value"] for name in self._parameters()}

    def delete_item(self):
        self._dynamodb.delete_item(TableName=self.name, Key={"key": {"S": "main"}})

    def is_provisioned(self, gateway):
        return (self.site.root / f"provisioned-{gateway.id}").exists()

    def untracked(self):
        saved = tracked(self.site)
        return {one for one in self.objects() if (type_of(one.address), one.id) not in saved}
