"""Every time limit, in seconds, with what it is for and where its value comes from.

A limit that is not said to be measured or documented is a guess. A stop's deadline can cut any
wait short.
"""

# Waiting for something on this machine. Each is several times what a busy machine needs.
POLL = 0.02  # between two looks at something that is about to change
MOMENT = 0.1  # between two effects of one cause, such as a kill that goes from process to process
ANSWER = 0.25  # for a process or a disk to answer, when we can go on without the answer
SLOW_ANSWER = 0.5  # the same for another tfinit, which may be importing a module
DISK_WRITE = 1.0  # for a record to be written, when a release is waiting
WIND_UP = 2.0  # for a process that was killed, or a task that was told to end, to be gone
DISK_HANG = 3.0  # after this long without an answer, a volume is taken to hang
LAST_WRITES = 5.0  # for the records and the report, at our exit
LAST_OUTPUT = 10.0  # for an engine's last output to be read, if the stop has no deadline
FOREVER = 3600.0  # poll() cannot take a longer time in one call, so an endless wait repeats this

# Looking for engines. Nothing announces a new process, so the tree is polled.
EAGER_POLL = 0.005  # while a provider is expected, since one was measured to live only 60 ms
ALERT_POLL = 0.05  # while an engine may start, or a stop is under way
FULL_WALK = 2.0  # the longest time between two looks at an engine, even if nothing has forked
EXEC = 0.03  # from a fork until the program runs; a signal in that time was seen to simply kill it
CLOCK_STEP = 0.05  # a larger change of the wall clock against the boot clock means that it was set

# A stop
SIGNAL_SPREAD = 0.02  # a sender that signals every process was measured to pause 1 ms in between
SLOW_SIGNAL_SPREAD = 0.06  # a script that does the same needs up to this for each process
LONGEST_SIGNAL_SPREAD = 1.0  # the most that an interrupt is delayed for such a sender
FIRST_SAVE = 1.0  # from an interrupt until the state that the engine saves at once is stored
CTRL_C_BURST = 2.0  # presses within this time of the first are taken for one impatient gesture
TERM_AFTER_PRESTOP = 2.0  # the kubelet's SIGTERM was measured to follow its hook by 30 ms
FINISH = 0.5  # unless --finish is given; with 1 s, stops were measured to outlast a SIGKILL at 2 s
SLOW_FIRST_SAVE = 10.0  # the most that providers stay paused for, once their engine is interrupted
STILL_AT_WORK = 15.0  # an engine mentions each operation every 10 s, until it has ended or failed
PROGRESS = 5.0  # between two log lines that say what we are waiting for
FORCING = 4.0  # the steps that force an engine are spread over this
RELEASE = 5.0  # for reading, unlocking and reading again, until a probe has shown what they take
FURTHER_RELEASE = 0.25  # for each further run, whose three probes were measured at 0.1 CPU s each
MARGIN = 1.0  # between our exit and the platform's SIGKILL
LONGEST_RESERVE = 45.0  # the most that forcing and releases take from a long grace period
SLOWEST_STOP = 120.0  # the slowest graceful stop that users have reported
ABANDONED_STOP = 300.0  # the grace period of a shielded engine whose caller is gone and gave none

# Backends
PROBE = 1.0  # an engine was measured to start and reach its backend in 0.1 to 0.7 s
LOCKING = 3.0  # an engine asks for its lock, and gives up if it is held, within this of its start
STATE_READ = 600.0  # for an engine that makes headway to print a state; 50 MB took it 3 CPU s
REQUEST = 10.0  # for one attempt to reach a backend
LONGEST_READ_REST = 60.0  # between two tries at a lock's ID, while its run lives
OUTAGE = 30.0  # for a server that fails to come back
FRESH_EVIDENCE = 10.0  # for this long, a sighting or a kill says something about who holds a lock
LONGEST_HOLD = 10.0  # of a paused engine, since Consul documents that a session lapses after 15 s
# A probe that takes the lock waits until a script has run no engine for this long. These are not
# round numbers, because a script's own sleeps are.
QUIET_SCRIPT, QUIET_AFTER_PROMPT = 47.0, 1.4

# Records
HEARTBEAT = 1.0  # between two touches of the file that shows that a tfinit lives
LEASE_HEARTBEAT = 10.0  # the same for a Lease; the kubelet renews its own as often
SILENCE = 30.0  # an older heartbeat is no sign of life, even if the two clocks differ
KUBERNETES_REQUEST = 2.0  # for the API server to answer, and between two writes of one Lease
TOKEN_LAPSE = 20.0  # a deleted pod's token was measured to work for about 10 s
LEASE_CLAIM = 90.0  # a claim on a Lease lapses after twice the time that settling it may take
RECOVERY = 10.0  # that a command waits for the records in a directory
LEASE_RECOVERY = 45.0  # that an engine waits for its state's Leases, so that SILENCE can pass
OLD_RECORDS = 0.4  # that a command waits for records that earlier starts could not settle
FIRST_REST, LONGEST_REST = 60.0, 24 * 3600.0  # until such a record is tried again
REPEATED_WARNING = 3600.0  # between two warnings that Leases cannot be written
WARNING_LIFE = 7 * 24 * 3600.0  # a warning that blocks no retry is listed for this long
