"""`mlenv run` on several nodes.

The nodes must agree on who takes part in each attempt, and on how it has ended, while any of them
may come, go, die or freeze at any moment. If each read the others' keys and drew its own
conclusions, two could read at different moments and conclude differently.

So all that happens is an event (`events.py`) in one log, which is kept in torch's store
(`event_log.py`). Every node applies the same events in the same order to its own copy of the job's
state (`job_state.py`), and so comes to the same verdict. No node leads: whichever first sees that
an event is due appends it (`participant.py`). The agent waits on that state (`several.py`).
"""
