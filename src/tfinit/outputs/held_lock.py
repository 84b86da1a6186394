"""Who holds a lock, and whether that run is alive, in words."""

from typing import Any, NamedTuple

from tfinit.core.holder import Holder
from tfinit.core.liveness import Condition
from tfinit.core.reasons import Reason, Why
from tfinit.outputs.report import holder_as_json, timestamp
from tfinit.outputs.wording import words


class HeldLock(NamedTuple):
    holder: Holder
    manual: str  # empty if the lock may be a server's, for a run that it executes
    status: Condition | None = None  # None if nothing is known of its run
    why: Reason = Why.NO_RECORD
    run_id: str | None = None
    is_kept: bool = False  # its run blocks a retry, and ``manual`` is the command that repairs it
    may_be_servers: bool = False  # nothing shows whether a server executes this state's runs

    @property
    def operation(self) -> str:
        word = self.holder.operation.removeprefix("OperationType").lower()
        return "import or console" if word == "invalid" else word

    @property
    def advice(self) -> str:
        if not self.manual:
            return "Look at the workspace's runs on the server, since one of them may hold it"
        if self.status in ("live", "orphaned"):
            return "Wait for it; only if it is stuck, stop it and then release the lock with"
        if self.is_kept:
            return "It stops a retry that would not be safe. Mend the state and release it with"
        if self.status == "dead":
            return "Check its state, then release the lock with"
        if self.may_be_servers:
            return "Only if no run on the server holds it, and its holder is dead, release it with"
        return "Once you know that it is dead, release the lock with"

    def age(self, now: float) -> str | None:
        if self.holder.created is None:
            return None
        minutes, seconds = divmod(max(0, int(now - self.holder.created)), 60)
        hours, minutes = divmod(minutes, 60)
        days, hours = divmod(hours, 24)
        parts = [f"{days}d", f"{hours}h", f"{minutes}m", f"{seconds}s"]
        return " ".join(parts[0 if days else 1 if hours else 2 if minutes else 3 :][:2])

    def line(self, now: float) -> str:
        line = f"the lock is held by {self.holder.who or 'somebody that the backend does not name'}"
        line += f" for {self.operation}" if self.operation else ""
        line += f", since {age} ago" if (age := self.age(now)) else ""
        return ": ".join(filter(None, (f"{line}; {words(self.why)}. {self.advice}", self.manual)))

    def as_json(self) -> dict[str, Any]:
        life = {"status": self.status, "why": words(self.why), "run": self.run_id}
        manual = self.manual or None
        return {"holder": holder_as_json(self.holder), **life, "manual_command": manual}

    def as_lines(self, now: float) -> list[str]:
        holder, age = self.holder, self.age(now)
        facts = {
            "Holder": holder.who,
            "Operation": self.operation,
            "Held for": age and f"{age}, since {timestamp(holder.created)}",
            "Lock ID": holder.id,
            "Alive?": words(self.why),
        }
        lines = [f"  {name:<10} {value or 'not known'}" for name, value in facts.items()]
        return lines + ([f"{self.advice}:", f"  {self.manual}"] if self.manual else [self.advice])
