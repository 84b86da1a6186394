"""The `code` of each log line. They are an interface: the reference says what to do for each."""

from typing import Literal

Code = Literal[
    # A run's lock and state
    "lock_free", "lock_released", "lock_kept", "lock_foreign", "lock_unknown", "lock_unchecked",
    "lock_in_the_way", "state_saved", "state_uncertain", "state_errored", "state_unknown",
    "resource_at_risk", "retry_blocked", "apply_refused",
    # A repair
    "repair_step", "repair_question", "repair_warning", "repair_left", "repaired",
    # A stop
    "stopping", "no_deadline", "waiting", "engine_interrupted", "engine_forced",
    "engine_out_of_reach", "command_killed", "apply_barred",
    # Records
    "run_alive", "nothing_to_recover", "warning_dropped", "records_unsettled",
    "records_unavailable",
    # tfinit and what it starts
    "cannot_run", "hook_failed", "keeper_killed", "plugin_cache_failed", "setting_ignored",
    "shield_unavailable", "orphan_reaped", "fault", "supervision_ended",
    # With -v
    "command_started", "engine_found", "lock_seen", "lock_probed", "lock_id_read",
]  # fmt: skip
