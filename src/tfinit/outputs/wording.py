"""The words for each reason."""

from tfinit.core.reasons import Detailed, Reason, Why

_NO_ID = "its ID was not read in time, and "
_BELOW = "it is left to the tfinit below (pid {})"
_POD = ", but its container is not shown to have ended, and may still run"

WORDS = {
    Why.NO_LOCK: "the backend holds no lock",
    Why.NO_LASTING_LOCK: "this {} backend keeps no lock after a run",
    Why.RELEASED: "the run ended without unlocking",
    Why.TAKEN_BY_NEXT_RUN: "the next run has taken it",
    Why.ACCEPTED_AS_DEAD: "the backend holds no lock, and the run is accepted as dead",
    Why.GONE_EARLIER: "it was gone when the run was settled",
    Why.PASSED_ON: "a later run has held it since",
    # Why a lock was not looked at
    Why.TAKES_NO_LOCK: "the run takes no lock",
    Why.TAKES_NONE_BUT_MAY_LIVE: "the run takes none, but may still be at work",
    Why.MAY_LOCK_BRIEFLY: "this command can hold the lock for a while, and tfinit cannot tell "
    "whether it did",
    Why.HELD_BRIEFLY: "this command can hold the lock for a while, and its user and host have "
    "locked {} since it began",
    Why.MAY_HAVE_MIGRATED: "{}. A migration locks both the old and the new backend. Run the same "
    "command again to see the ID of a lock that is left, and release each in a checkout whose "
    "backend block is the one that it is on",
    Why.NEVER_BEGAN: "it was stopped before it began",
    Why.SUCCEEDED: "no sign of failure",
    Why.NOT_ENDED: "the run had not ended",
    Why.NOT_CHECKED_YET: "it has not been checked yet",
    Why.RECORD_UNSETTLED: "its record is not settled",
    Why.SERVERS_RUN: "the run executes on the server, which holds the lock and releases it",
    Why.LEFT_BELOW: _BELOW,
    Why.UNFINISHED_BELOW: _BELOW + ", which has not finished",
    Why.SETTLED_ELSEWHERE: "another tfinit is settling it",
    Why.FAULT: "tfinit failed while it was checking",
    Why.OUT_OF_TIME: "there was no time left to check it",
    Why.NEXT_RUN_IN_THE_WAY: "a probe could have got in the way of the next run",
    Why.COMMAND_IN_THE_WAY: "a probe could have got in the command's way",
    Why.PROBE_WOULD_LOCK: "a probe would take the lock for a moment",
    Why.UNREADABLE_RUN: "the run's directory or environment could not be read",
    Why.UNKNOWN_BACKEND: "tfinit does not know the {} backend",
    Why.UNREADABLE_PLAN: "the saved plan is unreadable or encrypted, and its backend was not shown "
    "to be this directory's",
    # Whose it is
    Why.SAME_ID: "it has the ID that the run held it under",
    Why.DIED_HOLDING: "the run was seen holding it, and died before it could unlock",
    Why.NOT_FROM_THIS_COMMAND: "it is from another user, command or time",
    Why.TOOK_NO_LOCK: "the run took no lock",
    Why.OTHER_ID: "the run held its lock under another ID",
    Why.OTHER_USER: "{} holds it",
    Why.OTHER_OPERATION: "it is held for another operation ({})",
    Why.OTHER_VERSION: "it is held by another version ({})",
    Why.OLDER: "it is older than the run",
    Why.CREATED_AFTER_END: "it was created after the run ended",
    Why.CREATED_AFTER_OURS: "it was created after the run had its own",
    Why.HEIR: "another engine (pid {}) has taken it since",
    Why.RIVAL: "another live engine (pid {}) could own it",
    Why.NOT_YET: "the run is not shown to be dead, and may yet take the lock",
    Why.NEVER_SEEN: "the run was never seen holding a lock",
    Why.NOT_DEAD: "the run and its children are not shown to be dead",
    Why.CHILDREN_LIVE: "the run's children were not yet shown to be dead",
    Why.FAILED_TOO_SOON: "the run failed so soon that it may have unlocked before its ID was read",
    Why.MAY_HAVE_UNLOCKED: _NO_ID + "the run may have unlocked and another taken over",
    Why.MAY_BE_RELEASED: _NO_ID + "another tfinit may have released the run's lock",
    Why.NAMES_NO_HOLDER: "it names no holder, and the run was not killed just now",
    Why.UNDATED: "it does not say when it was created",
    Why.SERVERS_CLOCK: "by the server's clock it is not from the run's beginning",
    Why.CLOCK_STEPPED: "the clock was set while the run began",
    Why.NO_VERSION: "the engine's version could not be read",
    Why.MAY_BE_A_PROBES: "it may be from a probe of tfinit's that was cut short",
    Why.ID_NOT_RECORDED: "its ID could not be put on the run's record",
    # Why it stays
    Why.KEPT_BY_ENGINE: "the engine keeps it on purpose after a failed upload",
    Why.KEPT_BY_CHOICE: "it is the run's, but --unlock is never",
    Why.KEPT_FROM_RETRY: "it is the run's, and it stops a retry that would not be safe",
    Why.KEPT_WITHOUT_CLAIM: "it is the run's, but two recoveries cannot be kept apart here ({})",
    Why.WOULD_RELEASE: "it would be released: {}",
    Why.UNLOCK_FAILED: "the unlock did not work",
    Why.UNLOCK_UNCHECKED: "the unlock could not be checked: {}",
    Why.HELD_AFTER_UNLOCK: "it is held after the unlock, perhaps by a new run",
    Why.STALE_DIGEST: "every later run on this state will fail, because the engine ended after "
    "writing the state to S3 and before writing its digest to DynamoDB. The state is the newer "
    "one, so delete the old digest with: {}",
    # What went wrong with a probe
    Why.UNREADABLE: "it could not be read: {}",
    Why.STRAY_PROBE: "tfinit took the lock to read it, and may not have given it back",
    Why.NO_ANSWER_IN_TIME: "there was no answer in the time left",
    Why.NO_ENGINE: "the engine could not be started",
    Why.NO_ROOM: "there is no room in /dev/shm or the temporary directory",
    Why.REDIRECT: "the backend answered with a redirect that could not be followed",
    Why.NO_ROUTE: "nothing was sent, because the proxy in HTTP_PROXY or HTTPS_PROXY is not an "
    "http, https or socks5 address, or because REQUEST_METHOD forbids it",
    Why.ENCRYPTED: "the state is encrypted, and its key needs an initialised checkout and the "
    "run's variables, which TF_CLI_ARGS can give",
    Why.REFUSED: "the backend refused access",
    Why.UNREACHABLE: "the backend is unreachable",
    Why.TIMED_OUT: "the backend did not answer",
    Why.CERTIFICATE: "the backend's certificate was not accepted",
    Why.SERVER_ERROR: "the backend answered with an error",
    Why.NOT_UNDERSTOOD: "the answer was not understood",
    Why.NO_PEEK: "it cannot be read without taking it",
    Why.NO_WORKSPACE: "the workspace is gone, or these credentials cannot see it",
    Why.NO_UNLOCK_ADDRESS: "there is no unlock_address, so a probe could not unlock",
    Why.HOLDER_UNNAMED: "it is held, but the server does not say by whom",
    Why.LEASE_UNDESCRIBED: "the state's blob is leased, and nothing says by whom",
    Why.BLOB_UNDESCRIBED: "nothing says who holds the state's blob",
    # Why this may be another state
    Why.OTHER_ADDRESS: "the address here is not shown to be the run's: its query, headers, user "
    "name or profile's endpoint differ or are missing, and a record does not keep them",
    Why.OTHER_SETTINGS: "its backend's settings differ from ours, so this may be another state",
    Why.OTHER_ACCOUNT: "these credentials may be for another AWS account: the run used {}, and "
    "this is {}",
    Why.OTHER_AGENT: "the run used another machine's Consul agent, which may be in another cluster",
    Why.OTHER_CLUSTER: "no kubeconfig or service account here is shown to lead to the run's "
    "cluster",
    Why.NO_REGION: "the backend block names no region, so the run's is not known",
    Why.NO_FINGERPRINT: "its record does not say enough to show that this is the same state",
    Why.NOT_OUR_STATE: "a Lease is settled only with the backend settings of its state and its "
    "locks",
    # Whether a recorded run lives
    Why.END_ON_RECORD: "its end is on record",
    Why.TFINIT_RUNS: "its tfinit is running",
    Why.TFINIT_RUNS_ELSEWHERE: "its tfinit is running elsewhere",
    Why.TFINIT_RAN_LATELY: "its tfinit was running elsewhere a moment ago",
    Why.ENGINE_OUTLIVED: "its engine outlived its tfinit",
    Why.CHILD_OUTLIVED: "its engine is gone, but a child of it still runs",
    Why.PROCESSES_GONE: "its processes are gone",
    Why.REBOOTED: "the machine has restarted since",
    Why.CONTAINER_ENDED: "its container has ended",
    Why.CONTAINER_RESTARTED: "its container has been restarted as this one",
    Why.CONTAINER_TERMINATED: "Kubernetes shows its container as terminated",
    Why.TOKEN_LAPSED: "its pod is deleted, and that pod's token can no longer write",
    Why.TOKEN_MAY_WORK: "its pod is deleted, but that pod's token may still work",
    Why.ASSUMED_DEAD: "it is assumed dead after {:.0f}s of silence (--assume-dead-after)",
    Why.LOCKS_NOT_SHARED: "this filesystem may not share file locks",
    Why.NO_LIFE_FILE: "the file that shows whether its tfinit lives is missing",
    Why.POD_SILENT: "its pod is silent" + _POD,
    Why.POD_DELETED: "its pod is deleted" + _POD,
    Why.OTHER_MACHINE: "it ran on another machine, which is silent but may only be frozen or cut "
    "off",
    Why.MAY_BE_A_COPY: "this state directory is not shown to be the one that it used, and may be "
    "a copy",
    Why.OUT_OF_SIGHT: "its tfinit is gone, but its engine may still run where this tfinit cannot "
    "see it",
    Why.NO_RECORD: "no run record names this lock, so tfinit cannot tell whether its holder is "
    "alive",
    Why.RECORDS_UNREADABLE: "the run records could not be read ({})",
    Why.RUN_LIVES: "run {} is alive: {}",
    Why.RUN_IS_DEAD: "run {} is dead: {}",
    Why.RUN_MAY_BE_DEAD: "run {} may be dead: {}",
    Why.RUN_MAY_HOLD: "run {} ({}) may hold it, but so may any later run",
    Why.ENGINE_AT_WORK: "an engine here (pid {}) is at work on this state",
}


def words(*reasons: Reason | None) -> str:
    return "; ".join(map(_words_of, filter(None, reasons)))


def _words_of(reason: Reason) -> str:
    if not isinstance(reason, Detailed):
        return WORDS[reason]
    details = (_words_of(one) if isinstance(one, Reason) else one for one in reason.details)
    return WORDS[reason.kind].format(*details)
