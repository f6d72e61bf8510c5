"""What must hold whatever happens to a job's nodes. run.py runs many more seeds."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from chaos.disturbing import Disturber, own_processes, send
from chaos.scenario import HOSTS, JOBS, draw
from launch.journal import events, notes, said, whole_attempts
from support import eventually

SEEDS = range(*map(int, os.environ.get("CHAOS_SEEDS", "0:3").split(":")))
TIME_TO_END = 180


@pytest.mark.cluster
@pytest.mark.shipped_default
@pytest.mark.parametrize("seed", SEEDS)
def test_a_disturbed_job(cluster, seed):
    scenario = draw(seed)
    disturber = Disturber(scenario, cluster)
    launchers = disturber.launchers
    try:
        disturber.play()
        nothing_hangs(launchers)
        no_process_is_left()
    finally:
        send(own_processes(), signal.SIGKILL)
        tell_story(scenario, disturber)
    no_rank_runs_twice()
    no_finished_job_runs_again(disturber.attempts_with_a_kill)
    status_0_means_finished_or_stopped_on_request(launchers)
    the_record_is_whole_and_comes_once(launchers)
    a_bad_node_is_used_only_if_it_is_needed(JOBS[scenario.job].min_nodes, launchers)
    no_healthy_node_is_blamed(scenario.bad_host, launchers)
    a_spare_waits_for_the_end(launchers)
    if scenario.job == "any number":
        the_job_goes_on_while_its_first_node_does(launchers)


def nothing_hangs(launchers):
    eventually(lambda: not any(launcher.is_running() for launcher in launchers), TIME_TO_END)


def no_process_is_left():
    eventually(lambda: not own_processes(), 20)


def no_rank_runs_twice():
    starts = Counter((note["attempt"], note["rank"]) for note in notes("started"))
    assert set(starts.values()) <= {1}
    sizes = {(note["attempt"], note["size"]) for note in notes("started")}
    assert len(sizes) == len(dict(sizes))


def no_finished_job_runs_again(attempts_with_a_kill):
    # A rank or node that is killed on its way out has failed, for all that the others can tell.
    for attempt in whole_attempts("finished").keys() - attempts_with_a_kill:
        assert attempt == max(note["attempt"] for note in notes("started"))


def status_0_means_finished_or_stopped_on_request(launchers):
    was_warned = any("warn" in launcher.suffered for launcher in launchers)
    for launcher in launchers:
        if launcher.process.wait() != 0:
            continue
        endings = ("finished", "stopped") if was_warned else ("finished",)
        if launcher.has_ended_without_ranks():
            assert max(whole_attempts("started")) in whole_attempts(*endings), launcher.name
            continue
        own = [note for note in notes("started") if note["node"] == launcher.name]
        last = own[-1]["attempt"]
        pids = {note["pid"] for note in own if note["attempt"] == last}
        assert pids <= {note["pid"] for note in notes("stopped", "finished")}, launcher.name
        if "leave" not in launcher.suffered:
            assert last in whole_attempts(*endings), launcher.name


def the_record_is_whole_and_comes_once(launchers):
    first = launchers[0]
    recorded = [event["attempt"] for event in events("attempt_started")]
    assert recorded == sorted(set(recorded))
    lines = said(*(launcher.process for launcher in launchers))
    restarts = [line.partition(":")[0] for line in lines if line.startswith("restart ")]
    assert len(restarts) == len(set(restarts))
    if "kill" in first.suffered or not recorded:
        return
    if "leave" not in first.suffered:  # or it may have gone just before its own ranks began
        assert set(recorded) >= {note["attempt"] + 1 for note in notes("started")}
    (end,) = events("job_ended")
    assert end == events()[-1] and end["status"] == first.process.wait()
    if end["result"] == "finished":
        assert end["attempt"] - 1 in whole_attempts("finished")


def a_bad_node_is_used_only_if_it_is_needed(min_nodes, launchers):
    may_be_repaired = {launcher.host for launcher in launchers if "leave" in launcher.suffered}
    at_fault = {
        event["attempt"]: event.get("host")
        for event in events("attempt_ended")
        if event.get("kind") in ("failure", "stall", "lost_node")
    }
    for event in events("attempt_started"):
        host = at_fault.get(event["attempt"] - 1)
        is_bad = host in HOSTS[1:] and host == at_fault.get(event["attempt"] - 2)
        if is_bad and host not in may_be_repaired:
            assert host not in event["hosts"] or len(event["hosts"]) == min_nodes


def no_healthy_node_is_blamed(bad_host, launchers):
    guilty = {bad_host, *(launcher.host for launcher in launchers if launcher.suffered)}
    assert {event["host"] for event in events("node_left_out")} <= guilty
    for event in events("attempt_ended"):
        if event.get("kind") == "stall" and "host" in event:
            assert event["host"] in guilty, event


def a_spare_waits_for_the_end(launchers):
    ends = events("job_ended")
    if not ends or ends[0]["result"] != "finished" or launchers[0].suffered:
        return
    for launcher in launchers:
        if "waits as a spare" in launcher.process.output and not launcher.suffered:
            assert launcher.process.wait() == 0, launcher.name


def the_job_goes_on_while_its_first_node_does(launchers):
    first = launchers[0]
    if not first.suffered & {"leave", "kill"}:
        was_warned = any("warn" in launcher.suffered for launcher in launchers)
        assert notes("finished") or was_warned


def tell_story(scenario, disturber):
    """Pytest shows this if the test fails, or with -rP."""
    print(scenario.job, scenario.ranks, scenario.arguments, *disturber.diary, sep="\n")
    statuses = {each.name: each.process.popen.poll() for each in disturber.launchers}
    print(f"RESULT {scenario.job}: attempts {whole_attempts('started')}, statuses {statuses}")
    print(*events(), sep="\n")
    print(Path("journal").read_text() if Path("journal").exists() else "no rank has started")
    for launcher in disturber.launchers:
        print(f"--- {launcher.name}\n{launcher.process.output}")
