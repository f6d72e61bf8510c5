"""How a process ends whose model outlives the group."""

from pathlib import Path

from support import TESTS, WARM_PYTHON, script


def test_a_busy_native_thread_gets_the_gil_before_the_exit(processes):
    """The warm process leaves right after its exit handlers, so only those can have waited."""
    source = """
        import native_thread, torch
        from mlenv import env

        with env.init():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        torch.held_for_ever = model
        native_thread.start()
    """
    variables = {"PYTHONPATH": TESTS / "launch" / "programs"}
    assert processes.start(WARM_PYTHON, script(source), variables=variables).succeeds() == ""
    assert Path("finished").exists()
