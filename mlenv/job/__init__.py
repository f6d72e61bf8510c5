"""The running job: its links, the watch, stopping together, and the socket of `mlenv status`."""
