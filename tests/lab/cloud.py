"""Twenty resources of the real AWS provider on moto, and the truth about which of them exist."""

import base64
import json
import shutil
import subprocess

from lab.servers import aws

PROVIDER = {"aws": {"source": "registry.terraform.io/hashicorp/aws"}}
# Each key, and how an engine prints it.
KEYS = {
    'say "hi"': r'"say \"hi\""',
    "${x} %{y} $${z}": '"$${x} %%{y} $$${z}"',
    "é: Creating... [id=x]": '"é: Creating... [id=x]"',
    "back\\slash\nline": r'"back\\slash\nline"',
}
KINDS = {
    "aws_vpc": ("describe_vpcs", "Vpcs", "VpcId"),
    "aws_subnet": ("describe_subnets", "Subnets", "SubnetId"),
    "aws_internet_gateway": ("describe_internet_gateways", "InternetGateways", "InternetGatewayId"),
}


class Cloud:
    """Every object is tagged with its address, in base64, and with the site that made it."""

    def __init__(self, site, moto):
        self.site, self._ec2 = site, aws("ec2", moto.url)
        site.mirror("aws-provider")
        site.terraform["required_providers"] = PROVIDER
        skips = ("credentials_validation", "requesting_account_id", "metadata_api_check")
        settings = {"region": "us-east-1", "endpoints": [dict.fromkeys(("ec2", "sts"), moto.url)]}
        site.blocks["provider"] = {"aws": settings | {f"skip_{name}": True for name in skips}}
        self.configure()

    def configure(self, generation=1):
        """A new generation replaces eight resources, half of them before it destroys the old."""
        site = self.site
        (site.folder / "keys.json").write_text(json.dumps(KEYS))
        each = {"for_each": '${jsondecode(file("keys.json"))}'}

        def subnet(network, number):
            block = f"10.{network}.{generation}${{{number}}}.0/24"
            return {"vpc_id": f"${{aws_vpc.main[{network}].id}}", "cidr_block": block}

        def tagged(address):
            return {"tags": {"site": site.backend.name, "at": f'${{base64encode("{address}")}}'}}

        first_create = {"lifecycle": {"create_before_destroy": True}}
        site.resources = {
            "aws_vpc": {
                "main": {"count": 4, "cidr_block": "10.${count.index}.0.0/16"}
                | tagged("aws_vpc.main[${count.index}]")
            },
            "aws_subnet": {
                "odd": each
                | subnet(0, 'index(keys(jsondecode(file("keys.json"))), each.key)')
                | tagged("aws_subnet.odd[${each.value}]"),
                "swap": {"count": 4}
                | subnet(1, "count.index")
                | first_create
                | tagged("aws_subnet.swap[${count.index}]"),
            },
        }
        gateways = {"count": 2} | tagged(
            "module.net[${var.key}].aws_internet_gateway.out[${count.index}]"
        )
        module = {"terraform": {"required_providers": PROVIDER}, "variable": {"key": {}}}
        module["resource"] = {"aws_internet_gateway": {"out": gateways}}
        (site.folder / "net").mkdir(exist_ok=True)
        (site.folder / "net/main.tf.json").write_text(json.dumps(module))
        site.blocks["module"] = {"net": each | {"source": "./net", "key": "${each.value}"}}
        site.write()

    def objects(self):
        """The address of each ID."""
        found = {}
        ours = [{"Name": "tag:site", "Values": [self.site.backend.name]}]
        for call, listed, key in KINDS.values():
            for one in getattr(self._ec2, call)(Filters=ours)[listed]:
                tags = {tag["Key"]: tag["Value"] for tag in one["Tags"]}
                found[one[key]] = base64.b64decode(tags["at"]).decode()
        return found

    def tracked(self):
        resources = json.loads(self.site.backend.state() or "{}").get("resources", [])
        return {one["attributes"]["id"] for resource in resources for one in resource["instances"]}

    def mistakes(self, untracked):
        """Where a report's account of what is at risk differs from the truth."""
        objects, tracked = self.objects(), self.tracked()
        named = {one["id"]: one["address"] for one in untracked["created"] + untracked["replaced"]}
        creating = {one["address"] for one in untracked["in_flight"] if one["action"] == "create"}
        found = [
            f"unnamed: {address} {key}"
            for key, address in objects.items()
            if key not in tracked and key not in named and address not in creating
        ]
        return found + [
            f"false ID: {address} {key}"
            for key, address in named.items()
            if objects.get(key) != address or key in tracked
        ]

    def left_after_advice(self, untracked):
        """Do as the import blocks say. Returns what a plan would then do to existing objects."""
        site, saved = self.site, set(self.objects().values())
        if untracked["imports"]:
            shutil.copy(untracked["imports"], site.folder / "imports.tf")
            for line in (site.folder / "imports.tf").read_text().splitlines():
                if line.startswith("# replacement"):
                    env = site.env | {"PATH": f"{site.engine.rpartition('/')[0]}:/usr/bin"}
                    command = ["sh", "-c", line.split("`")[-2]]
                    subprocess.run(command, cwd=site.folder, env=env, check=True, stdout=-3)
        messages = map(json.loads, site.run("plan", "-json").splitlines())
        changes = [one["change"] for one in messages if one["type"] == "planned_change"]
        named = {one["address"] for one in untracked["created"] + untracked["replaced"]}
        actions = {change["resource"]["addr"]: change["action"] for change in changes}
        return [f"not imported: {at}" for at in named if actions.get(at) != "import"] + [
            f"made again: {at}" for at in saved if actions.get(at) == "create"
        ]
