"""Pids wrap, so a lower one can be the younger process."""

from tfinit.core.process import Process, ProcessInfo
from tfinit.system import host, tree


def order(monkeypatch, *rows):
    table = {pid: ProcessInfo(Process(pid, born), parent, "", "") for pid, born, parent in rows}
    monkeypatch.setattr(host, "look", table.get)
    return [info.process.pid for info in tree.look_at(sorted(table))]


def test_a_parent_comes_before_a_child_of_the_same_clock_tick(monkeypatch):
    rows = (1, 0, 0), (32767, 5, 1), (301, 5, 32767), (300, 5, 301), (299, 6, 1)
    assert order(monkeypatch, *rows) == [1, 32767, 301, 300, 299]


def test_a_process_that_is_its_own_parent_is_listed(monkeypatch):
    assert order(monkeypatch, (0, 0, 0), (1, 0, 0)) == [0, 1]  # as on macOS
