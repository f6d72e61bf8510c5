"""The restart counts, for the plan."""

from mlenv.launch.attempts import RestartCounts as RestartCounts
