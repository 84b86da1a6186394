"""Go's rules for proxies. ``end_to_end/test_routes.py`` holds a sample against real engines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit.system.proxies import NoRoute, direct_servers, exempting, proxy_for

PROXIES = {"HTTP_PROXY": "http://proxy:1", "HTTPS_PROXY": "http://proxy:2"}
# For each NO_PROXY, the servers that are reached directly, and then some that are not.
EXEMPTIONS = {
    "": ("localhost localhost:1 127.9.9.9 [::1] [::ffff:127.0.0.1]", "LOCALHOST a.localhost a"),
    "a, * ,b": ("a.test 10.1.2.3 [fd00::1]", ""),
    "10.9.9.9/8": ("10.1.2.3 10.1.2.3:81 [::ffff:10.1.2.3]", "11.1.2.3 ten.test"),
    "fd00::/8": ("[fd00::1] [FD00::1]:81", "[fe00::1] 10.1.2.3"),
    "10.0.0.0/255.0.0.0,10.*,10.0.0.0/8:80,10.1.2.3/33": ("", "10.1.2.3"),
    "10.1.2.3:81,[fd00::1]:81": ("10.1.2.3:81 [fd00:0::1]:81", "10.1.2.3 [fd00::1]"),
    "fd00::1,[fd00::2]": ("[fd00::1]:81", "[fd00::2]"),
    "Corp.Test": ("corp.test a.b.CORP.test:81 me:pw@corp.test", "acorp.test corp.test.x"),
    ".corp.test": ("a.corp.test", "corp.test"),
    "*.corp.test": ("a.corp.test a.b.corp.test", "corp.test"),
    "*corp.test,corp.*,*:80,:80,http://corp.test": ("", "corp.test a.corp.test"),
    "corp.test:80": ("corp.test a.corp.test:80", "corp.test:81"),
    "a.test b.test;c.test": ("", "a.test b.test c.test"),
    "bücher.test": ("xn--bcher-kva.test a.bücher.test", "bucher.test"),
}


@pytest.mark.parametrize("no_proxy", EXEMPTIONS)
def test_no_proxy(no_proxy):
    direct, proxied = map(str.split, EXEMPTIONS[no_proxy])
    env = PROXIES | {"NO_PROXY": no_proxy}
    assert [one for one in direct + proxied if proxy_for(f"http://{one}/state", env)] == proxied


@pytest.mark.parametrize(
    ("scheme", "env", "proxy"),
    [
        ("https", PROXIES, "http://proxy:2"),
        ("https", {"HTTP_PROXY": "proxy", "ALL_PROXY": "proxy", "Https_Proxy": "proxy"}, ""),
        ("https", PROXIES | {"REQUEST_METHOD": "GET"}, "http://proxy:2"),
        ("https", PROXIES | {"no_proxy": "a.test:443"}, ""),
        ("http", PROXIES | {"http_proxy": "other"}, "http://proxy:1"),
        ("http", {"HTTP_PROXY": "", "http_proxy": "me:p@ss@other:3"}, "http://me:p@ss@other:3"),
        ("http", PROXIES | {"NO_PROXY": "b.test", "no_proxy": "a.test"}, "http://proxy:1"),
        ("http", {"HTTP_PROXY": "socks5h://[fd00::1]:3/"}, "socks5h://[fd00::1]:3/"),
    ],
)
def test_which_variable_counts(scheme, env, proxy):
    assert proxy_for(f"{scheme}://a.test", env) == proxy


@pytest.mark.parametrize("proxy", ["socks4://a", " a:1", "a:1\r", '"a:1"', "http://", "a:b"])
def test_a_proxy_that_cannot_be_used_is_no_reason_to_go_direct(proxy):
    with pytest.raises(NoRoute):
        proxy_for("http://a.test", {"HTTP_PROXY": proxy})


@given(st.sampled_from(["me:pw@A.test", "a.test:81", "[fd00::1]", "10.1.2.3:"]), st.text())
def test_the_servers_that_a_run_reached_directly_stay_exempt(server, no_proxy):
    url = f"https://{server}/state?token=secret"
    direct = direct_servers([url], {})
    assert "pw" not in direct and "secret" not in direct
    assert not proxy_for(url, exempting(direct, PROXIES | {"no_proxy": no_proxy}))
