"""cos, of Tencent Cloud. It is laid out and probed as oss is, but always has a lock."""

from tfinit.backends.oss import Oss


class Cos(Oss):
    needs = ""
    route = """region endpoint domain TENCENTCLOUD_REGION TENCENTCLOUD_ENDPOINT accelerate
        TENCENTCLOUD_DOMAIN"""
