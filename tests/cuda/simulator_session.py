"""A second pytest session that runs tests on request, in its own process: the simulator patches torch globally."""

import functools
import os

import pytest
from _pytest.runner import runtestprotocol
from forked_processes import SERVER, TIMEOUT


def run_on_simulator(item, next_item):
    """Run the test `item` in the simulator's process, and report its outcome as if it had run here."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    item.session._setupstate.teardown_exact(next_item)  # finalizes the fixtures of the previous test's module
    process, connection = _start_session(item.config, item.path.parent)
    try:
        connection.send(item.nodeid)
        if not connection.poll(TIMEOUT):
            raise TimeoutError(f"no result within {TIMEOUT} s")
        reports = [item.ihook.pytest_report_from_serializable(config=item.config, data=d) for d in connection.recv()]
    except (EOFError, OSError) as error:
        process.kill()
        _start_session.cache_clear()
        message = f"The simulator's process failed: {error!r}"
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


@functools.cache
def _start_session(config, test_directory):
    connection, child_connection = SERVER.Pipe()
    arguments = [str(test_directory), f"--rootdir={config.rootpath}", "--tb=short", "-p", "no:cacheprovider"]
    process = SERVER.Process(target=_serve_tests, args=(child_connection, arguments))
    process.start()
    child_connection.close()
    config.add_cleanup(process.kill)
    return process, connection


def _serve_tests(connection, arguments):
    import simulated_cuda

    class RequestLoop:
        def pytest_runtestloop(self, session):
            items, config = {item.nodeid: item for item in session.items}, session.config
            while True:
                reports = runtestprotocol(items[connection.recv()], log=False)
                connection.send([config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports])

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    simulated_cuda.install()
    pytest.main(arguments, [RequestLoop()])
