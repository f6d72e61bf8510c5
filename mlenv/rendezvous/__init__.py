"""How ranks find each other, and say why when they cannot. Only a job of several ranks loads this.

Read in this order:

- `endpoint.py` finds where the ranks meet, and `joining.py` leads from there to a group.
- `protocol.py` describes the roll call. `roll_call.py` is each rank's part, with its calls to the
  store in `attendee.py`. `collector.py` is the master's, with its reasoning in `roster.py`.
- `group_call.py` then has torch make the group. `torch_rendezvous.py` does without a roll call.
"""
