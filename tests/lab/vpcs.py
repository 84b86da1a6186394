"""VPCs of the real AWS provider on moto, of which the last is made but never acknowledged."""

import collections
import threading

from lab.cloud import PROVIDER, provider_block, tracked
from lab.servers import aws
from lab.standins import Proxy
from lab.waiting import until


class Vpcs(Proxy):
    """Stands before moto, so that an apply stays with one create in flight until ``let_go``."""

    def __init__(self, site, moto, count):
        super().__init__(moto.url)
        self.site, self.count, self._ec2 = site, count, aws("ec2", moto.url)
        self._is_free = threading.Event()

    def __enter__(self):
        super().__enter__()
        site = self.site
        site.mirror("aws-provider")
        site.terraform["required_providers"] = PROVIDER
        site.blocks["provider"] = provider_block(self.url, "ec2")

        def vpc(at):
            return {"cidr_block": "10.0.0.0/16", "tags": {"site": site.backend.name, "at": at}}

        first = vpc("aws_vpc.main[${count.index}]") | {"count": self.count - 1}
        last = vpc("aws_vpc.last") | {"depends_on": ["aws_vpc.main"]}
        site.resources = {"aws_vpc": {"main": first, "last": last}}
        site.init()
        return self

    def __exit__(self, *_):
        self.let_go()
        super().__exit__()

    def _pass_on(self, request):
        reply = super()._pass_on(request)
        if b"Action=CreateVpc&" in request.body and b"aws_vpc.last" in request.body:
            self._is_free.wait()
        return reply

    def let_go(self):
        self._is_free.set()

    def objects(self):
        """The address of each ID."""
        ours = [{"Name": "tag:site", "Values": [self.site.backend.name]}]
        return {
            vpc["VpcId"]: next(tag["Value"] for tag in vpc["Tags"] if tag["Key"] == "at")
            for vpc in self._ec2.describe_vpcs(Filters=ours)["Vpcs"]
        }

    def made_twice(self):
        return [
            at for at, count in collections.Counter(self.objects().values()).items() if count > 1
        ]

    def tracked(self):
        return {key for _, key in tracked(self.site)}

    def found(self, address):
        """The answer to a repair that asks for the object of ``address``."""
        (key,) = [key for key, at in self.objects().items() if at == address]
        return "--found", f"{address}={key}"

    def wait_until_all_exist(self, running):
        running.wait_for("aws_vpc.last: Creating...", timeout=300)
        until(lambda: len(self.objects()) == self.count, running.output)
        return running
