"""The running job: the watch, stopping together, and the socket of `mlenv status`.

It needs a default group and that group's store, whoever has made them. In the order of reading:

- `running.py` gives a group its monitor, for `init()` or for `observer.py`, which notices a group
  in a script that never imports mlenv.
- `links.py` connects each rank to the two coordinators, and `messages.py` lists what they say.
- `monitor.py` is each rank's thread, and `coordinator.py` the one that decides for all.
- `watch.py` raises a rank's alarms, `inquiries.py` answers them, and `stall_report.py` words that.
- `whereabouts.py` tells `mlenv run` where a rank is, also without a group.
- `stop_requests.py` and `stop_agreement.py`, `long_waits.py` and `lingering.py` each hold one
  further exchange.

No module here imports torch before it is used, and nothing is sent while all is well.
"""
